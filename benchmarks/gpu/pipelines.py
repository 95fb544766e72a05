"""The four pipelines on the GPU, with their default options: checked against torch, and timed by streams."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import triton

from benchmarks.gpu.checkpoints import VOICE, WORD
from benchmarks.gpu.comparison import Comparison
from foretell import (
    AudioFormat,
    ControlOptions,
    DescribeOptions,
    ModelOptions,
    Observation,
    SpeakOptions,
    Spoken,
    TranscribeOptions,
)
from foretell.api.options import SAMPLE_RATE
from foretell.decoding.jobs import Job
from foretell.kernels import select_backend

STREAMS = (1, 4, 16, 64)


class Request(NamedTuple):
    seed: int
    tiny: bool
    varied: bool
    """Whether requests differ in their options, to reach more of the code. Timed ones do not."""

    @property
    def is_odd(self) -> bool:
        return self.varied and self.seed % 2 == 1

    def picture(self, side: int) -> np.ndarray:
        return np.random.default_rng(self.seed).integers(0, 256, (side, side, 3), np.uint8)


def load_asr() -> Any:
    """Whisper with Parakeet. The audio comes as samples, and any sound counts as speech."""
    from foretell.asr import vad
    from foretell.pipelines import transcriber

    def pass_samples(chunks: Iterator[np.ndarray], *_: Any, **__: Any) -> Any:
        yield from chunks
        return []

    transcriber.decode_stream = pass_samples
    vad.VoiceDetector._run = lambda _, samples: np.ones(len(samples) // vad.FRAME)
    return transcriber.Transcriber(ModelOptions(device="cuda", drafter="hybrid.safetensors"))


def transcribe(transcriber: Any, request: Request) -> int:
    """An utterance of 5 to 6 s, which both models write. A varied one is live, and so has partials."""

    def idle() -> Job[None]:
        yield None

    def chunks() -> Iterator[np.ndarray]:
        seconds = (1 if request.tiny else 5) + request.seed % 4 / 4
        samples = np.random.default_rng(request.seed).normal(0, 0.1, (1, int(seconds * SAMPLE_RATE)))
        for chunk in np.array_split(samples.astype(np.float32), math.ceil(seconds), axis=1):
            yield chunk
            if request.varied:
                transcriber._engine.submit(idle(), slack=math.inf).result()

    options = TranscribeOptions(languages=("en",), always_check=True, retry=False)
    *_, done = transcriber.stream(chunks(), AudioFormat(encoding="f32le"), options, live=request.varied)
    return int(done.stats.tokens)


def load_vlm() -> Any:
    from foretell.pipelines.describer import Describer

    return Describer(ModelOptions(device="cuda", drafter="eagle.safetensors"))


def describe(describer: Any, request: Request) -> int:
    """32 tokens about one tile. A varied answer has all tiles, or else is sampled."""
    options = DescribeOptions(
        max_tokens=3 if request.tiny else 32,
        tiles=(None if request.is_odd else 17) if request.varied else 1,
        **({"temperature": 1.0, "top_k": 20, "draft": "model-free"} if request.is_odd else {}),
    )
    picture = request.picture(256 if request.tiny else 1024 if request.varied else 512)
    picture[: len(picture) // 3] = 255  # The tower merges blank patches, so its tiles differ in length.
    return int(describer.describe(picture, "Why?", options).stats.tokens)


def load_vla() -> Any:
    from foretell.pipelines.controller import Controller

    return Controller(ModelOptions(device="cuda", model="metaworld"))


def act(controller: Any, request: Request) -> int:
    """One chunk of the shipped policy, with its real weights."""
    images = dict.fromkeys(controller.cameras, request.picture(96))
    observation = Observation(images=images, instruction="open the drawer", state=[0.0, 0.6, 0.2, 1.0])
    options = ControlOptions(horizon=1 if request.tiny else None, tolerance=(2,) if request.is_odd else ())
    return int(controller.act(observation, options).stats.tokens)


def load_tts() -> Any:
    from foretell.pipelines.speaker import Speaker

    return Speaker(ModelOptions(device="cuda", model=VOICE, drafter="speech-drafter.safetensors"))


def speak(speaker: Any, request: Request) -> int:
    """About 2 s of speech."""
    options = SpeakOptions(seed=request.seed, accept="groups" if request.is_odd else "exact")
    events = speaker.speak(" ".join([WORD] * (1 if request.tiny else 16)), options)
    (spoken,) = (event for event in events if isinstance(event, Spoken))
    assert spoken.status in ("complete", "runaway"), spoken
    return spoken.stats.tokens


PIPELINES: dict[str, tuple[Callable[[], Any], Callable[[Any, Request], int]]] = {
    "asr": (load_asr, transcribe),
    "vlm": (load_vlm, describe),
    "vla": (load_vla, act),
    "tts": (load_tts, speak),
}


def _together(name: str, pipeline: Any, requests: list[Request]) -> list[int]:
    """Each request's number of tokens."""
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(PIPELINES[name][1], [pipeline] * len(requests), requests))


def check(name: str, tiny: bool) -> None:
    """Every kernel agrees with torch, none is compiled late, and nothing falls back or is retried."""
    comparison, warnings, compiled = Comparison(), BufferingHandler(1000), list[str]()
    warnings.setLevel(logging.WARNING)
    logging.getLogger("foretell").addHandler(warnings)
    with patch(
        "foretell.pipelines.pipeline.select_backend", lambda *a: comparison.attach(select_backend(*a))
    ):
        pipeline = PIPELINES[name][0]()
    with pipeline:
        triton.knobs.runtime.jit_cache_hook = lambda repr, **_: compiled.append(repr)
        tokens = _together(name, pipeline, [Request(seed, tiny, True) for seed in range(2 if tiny else 4)])
    info = pipeline.info
    print(f"{info.backend} on {info.device} in {info.precision}, with {info.drafter}: {sum(tokens)} tokens")
    print(
        "Compared with torch:",
        ", ".join(f"{count} of {kernel}" for kernel, count in comparison.calls.items()),
    )
    assert not warnings.buffer, "\n".join(map(warnings.format, warnings.buffer))
    assert not comparison.mismatches, f"calls that differ from torch: {dict(comparison.mismatches)}"
    assert not compiled, f"compiled after loading: {compiled}"
    assert info.backend == "triton" and all(tokens)


def time_streams(name: str, tiny: bool) -> None:
    """Requests that all start together. Random weights accept few drafts, so this is near plain decoding."""
    print(f"{'streams':>8}{'graphs':>8}{'seconds':>10}{'tokens/s':>10}")
    for graphs in (True,) if tiny else (False, True):
        os.environ["FORETELL_CUDA_GRAPHS"], seed = str(int(graphs)), 0
        with PIPELINES[name][0]() as pipeline:
            if not tiny:  # The first request also warms up the host's side.
                _together(name, pipeline, [Request(seed, tiny, False)])
            for streams in STREAMS[:1] if tiny else STREAMS:
                requests = [Request(seed := seed + 1, tiny, False) for _ in range(streams)]
                began = time.perf_counter()
                tokens = sum(_together(name, pipeline, requests))
                seconds = time.perf_counter() - began
                print(f"{streams:8}{'on' if graphs else 'off':>8}{seconds:10.3f}{tokens / seconds:10.0f}")
