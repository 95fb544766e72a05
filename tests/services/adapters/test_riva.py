"""Riva's service, through NVIDIA's client and LiveKit's plug-in."""

import queue

import grpc
import numpy as np
import pytest
import riva.client as riva
from riva.client.proto import riva_asr_pb2 as pb

from foretell import HotWord, TranscribeOptions
from foretell.services.adapters.riva import _options
from tests.services.adapters import peers
from tests.speech import PCM, SAMPLE, cut, finals, pcm, spoken, wav

RAW = {"encoding": riva.AudioEncoding.LINEAR_PCM, "sample_rate_hertz": 16000, "language_code": "en-US"}
ENGLISH = TranscribeOptions(languages=("en",), words=True)


@pytest.fixture(scope="module")
def service(server):
    auth = riva.Auth(uri=server.grpc_address)
    with auth.channel:
        yield riva.ASRService(auth)


@pytest.fixture(scope="module")
def live(own):
    return finals(own.stream([pcm(end=8)], PCM, ENGLISH))


def timed(words):
    return [(word.word, round(1000 * word.start), round(1000 * word.end)) for word in words]


def test_a_file_gives_the_same_text_and_word_times(service, own):
    config = riva.RecognitionConfig(language_code="en-US", enable_word_time_offsets=True)
    (result,), expected = (
        service.offline_recognize(SAMPLE.read_bytes(), config).results,
        own.transcribe(SAMPLE, ENGLISH),
    )
    (best,) = result.alternatives
    assert (best.transcript, best.language_code) == (expected.text, ["en"])
    assert [(word.word, word.start_time, word.end_time) for word in best.words] == timed(expected.words)
    assert result.audio_processed == pytest.approx(expected.duration)


def test_a_wav_streamed_with_its_header_gives_the_same_finals(service, live):
    config = riva.StreamingRecognitionConfig(config={**RAW, "enable_word_time_offsets": True})
    data = wav(pcm(end=8))
    results = [
        r
        for reply in service.streaming_response_generator([data[:1], *cut(data[1:], 3200)], config)
        for r in reply.results
    ]
    assert [(r.is_final, r.alternatives[0].transcript) for r in results] == [
        (True, final.text) for final in live
    ]
    assert [(w.word, w.start_time, w.end_time) for w in results[1].alternatives[0].words] == timed(
        live[1].words
    )


def test_interims_come_and_a_flush_leaves_the_stream_open(service):
    requests = queue.SimpleQueue()
    replies = service.stub.StreamingRecognize(iter(requests.get, None), timeout=120)
    results = (result for reply in replies for result in reply.results)
    for fields in (
        {"streaming_config": {"config": RAW, "interim_results": True}},
        {"audio_content": pcm(end=2)},
    ):
        requests.put(pb.StreamingRecognizeRequest(**fields))
    interim = next(results)
    assert (interim.is_final, 0 < interim.stability <= 1) == (False, True)
    requests.put(pb.StreamingRecognizeRequest(runtime_config={"force_eou": "true"}))
    final = next(result for result in results if result.is_final)
    assert (spoken(final.alternatives[0].transcript)[:3], final.audio_processed) == (
        ["the", "morning", "train"],
        2,
    )
    requests.put(pb.StreamingRecognizeRequest(audio_content=pcm(3.5, 8)))
    requests.put(None)
    assert "river" in [*results][-1].alternatives[0].transcript


def test_channels_can_be_kept_apart(service):
    left = np.frombuffer(pcm(end=3.5), "<i2")
    config = riva.RecognitionConfig(
        **RAW, audio_channel_count=2, enable_separate_recognition_per_channel=True
    )
    results = service.offline_recognize(np.stack([0 * left, left], 1).tobytes(), config).results
    assert [(r.channel_tag, "train" in r.alternatives[0].transcript) for r in results] == [
        (1, False),
        (2, True),
    ]


def test_boosts_and_endpointing_become_options():
    config = riva.RecognitionConfig(language_code="multi")
    riva.add_word_boosting_to_config(config, ["Foretell"], 40)
    riva.add_endpoint_parameters_to_config(config, -1, -1, 320, 240, -1, -1)  # Pipecat's
    riva.add_custom_configuration_to_config(config, "task:translate")
    hot_words = (HotWord("Foretell", 2),)
    assert _options(config) == TranscribeOptions(hot_words=hot_words, endpoint_seconds=0.32, task="translate")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"profanity_filter": True}, "profanity_filter"),
        ({"diarization_config": {"enable_speaker_diarization": True}}, "diarization"),
        ({"speech_contexts": [{"phrases": ["no"], "boost": -5}]}, "negative boost"),
        ({"endpointing_config": {"stop_threshold": 0.9}}, "stop_threshold"),
        ({"custom_configuration": {"model": "/some/path"}}, "custom_configuration['model']"),
        ({"sample_rate_hertz": 0}, "sample_rate_hertz"),
        ({"language_code": "tlh"}, "tlh"),
        ({"encoding": 99}, "encoding"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(service, fields, cause):
    with pytest.raises(grpc.RpcError) as raised:
        service.offline_recognize(bytes(3200), riva.RecognitionConfig(**{**RAW, **fields}))
    assert (raised.value.code(), cause in raised.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def test_the_served_model_is_listed(service):
    reply = service.stub.GetRivaSpeechRecognitionConfig(pb.RivaSpeechRecognitionConfigRequest())
    assert {model.model_name for model in reply.model_config} == {"openai/whisper-tiny"}


def test_livekit_gets_the_same_finals(server, live, tmp_path):
    (tmp_path / "audio").write_bytes(pcm(end=8))
    events = peers.run("livekit_riva.py", server.grpc_address, tmp_path / "audio")
    assert [event[1] for event in events if event[0] == "final_transcript"] == [final.text for final in live]
    assert (events[0], events[-1]) == (["start_of_speech"], ["end_of_speech"])
