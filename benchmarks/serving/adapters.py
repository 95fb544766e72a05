"""What each adapter adds to the same work through `foretell.v1`, by pairs that take turns to go first."""

import base64
import contextlib
import io
import json
import queue
import time
from collections.abc import Callable
from statistics import median

import httpx2
import numpy as np
import riva.client as riva
from riva.client.proto import riva_asr_pb2
from websockets.sync.client import connect

from benchmarks.serving import inputs
from foretell import Client, ControlOptions, DescribeOptions, Flush, Flushed, SpeakOptions, TranscribeOptions
from foretell.api.v1 import speech_pb2, speech_pb2_grpc
from foretell.services.adapters import arrays
from foretell.services.launcher import Server

_PAIRS = 40
_ENGLISH = TranscribeOptions(languages=("en",))

Work = Callable[[], object]


def _compare(name: str, own: Work, adapted: Work) -> None:
    """Each returns its text or its actions."""
    times: dict[Work, list[float]] = {own: [], adapted: []}
    for number in range(_PAIRS + 2):
        results = []
        for work in [own, adapted][:: 1 if number % 2 else -1]:
            began = time.perf_counter()
            results.append(work())
            times[work].append(1000 * (time.perf_counter() - began))
        if results[0] != results[1]:
            raise RuntimeError(f"{name} gave another result")
    added = median(b - a for a, b in zip(times[own][2:], times[adapted][2:], strict=True))
    print(f"{name}: {added:+.1f} ms on {median(times[own][2:]):.1f} ms", flush=True)


def measure(server: Server) -> None:
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(Client(server.grpc_address))
        http = stack.enter_context(httpx2.Client(base_url=f"http://{server.http_address}", trust_env=False))
        _speech(server, own, http, stack)
        _others(server, own, http, stack)


def _speech(server: Server, own: Client, http: httpx2.Client, stack: contextlib.ExitStack) -> None:
    pcm, auth = inputs.sample()[: 2 * 48_000], riva.Auth(uri=server.grpc_address)
    wav, service, stub = (
        inputs.wav(pcm),
        riva.ASRService(auth),
        speech_pb2_grpc.SpeechServiceStub(auth.channel),
    )
    config = riva.RecognitionConfig(encoding="LINEAR_PCM", sample_rate_hertz=16000, language_code="en")
    _compare(
        "Riva, a file",
        lambda: stub.Transcribe(speech_pb2.TranscribeRequest(audio=wav, options={"languages": ["en"]})).text,
        lambda: service.offline_recognize(wav, config).results[0].alternatives[0].transcript,
    )
    _compare(
        "OpenAI transcriptions",
        lambda: own.transcribe(wav, _ENGLISH).text,
        lambda: http.post(
            "/v1/audio/transcriptions", files={"file": io.BytesIO(wav)}, data={"language": "en"}
        ).json()["text"],
    )

    chunks, requests = queue.SimpleQueue(), queue.SimpleQueue()
    events = stack.enter_context(own.stream(iter(chunks.get, None), inputs.PCM, _ENGLISH))
    replies = service.stub.StreamingRecognize(iter(requests.get, None))
    stack.callback(replies.cancel)
    requests.put(riva_asr_pb2.StreamingRecognizeRequest(streaming_config={"config": config}))
    socket = stack.enter_context(connect(f"ws://{server.http_address}/v1/realtime", proxy=None))
    settings = {"format": {"rate": 16000}, "transcription": {"language": "en"}, "turn_detection": None}
    socket.send(json.dumps({"type": "session.update", "session": {"audio": {"input": settings}}}))

    def flushed() -> str:
        chunks.put(pcm)
        chunks.put(Flush())
        seen = [next(events)]
        while not isinstance(seen[-1], Flushed):
            seen.append(next(events))
        return seen[-2].text

    def forced() -> str:
        requests.put(riva_asr_pb2.StreamingRecognizeRequest(audio_content=pcm))
        requests.put(riva_asr_pb2.StreamingRecognizeRequest(runtime_config={"force_eou": "true"}))
        return next(replies).results[0].alternatives[0].transcript

    def committed() -> str:
        socket.send(
            json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(pcm).decode()})
        )
        socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        return next(event["transcript"] for event in map(json.loads, socket) if "transcript" in event)

    _compare("Riva, a stream's flush", flushed, forced)
    _compare("OpenAI Realtime, a commit", flushed, committed)


def _others(server: Server, own: Client, http: httpx2.Client, stack: contextlib.ExitStack) -> None:
    picture, observation = inputs.PICTURE.read_bytes(), inputs.observation(np.random.default_rng(0))
    image = {"type": "image_url", "image_url": f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}"}
    chat = {
        "messages": [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}],
        "max_tokens": 4,
    }
    _compare(
        "OpenAI chat",
        lambda: own.describe(picture, "What is it?", DescribeOptions(max_tokens=4)).text,
        lambda: http.post("/v1/chat/completions", json=chat, timeout=60).json()["choices"][0]["message"][
            "content"
        ],
    )
    _compare(
        "OpenAI speech, as PCM",
        lambda: b"".join(
            getattr(event, "pcm", b"") for event in own.speak("The door is open.", SpeakOptions())
        ),
        lambda: (
            http.post(
                "/v1/audio/speech", json={"input": "The door is open.", "response_format": "pcm"}
            ).content
        ),
    )

    socket = stack.enter_context(connect(f"ws://{server.http_address}", proxy=None, compression=None))
    socket.recv()
    fields = {
        "image": observation.images["front"],
        "state": np.array(observation.state),
        "instruction": observation.instruction,
    }

    def infer() -> list:
        socket.send(arrays.pack(fields))
        return arrays.unpack(socket.recv())["actions"].tolist()

    _compare("openpi", lambda: [*map(list, own.act(observation).actions)], infer)
    _compare(
        "OpenVLA's /act",
        lambda: [*own.act(observation, ControlOptions(horizon=1)).actions[0]],
        lambda: (
            http.post("/act", content=json.dumps(fields, default=arrays.to_json))
            .json(object_hook=arrays.from_json)
            .tolist()
        ),
    )
