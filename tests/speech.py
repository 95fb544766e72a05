"""The bundled sample, and ways to stream it."""

import functools
import io
import re
import time
import wave
from dataclasses import replace
from pathlib import Path

import numpy as np

from foretell import AudioFormat, Final, ModelOptions, Stats, Transcriber
from foretell.media.source import open_audio

SAMPLE = Path(__file__).resolve().parents[1] / "examples" / "sample.ogg"
SENTENCES = (
    "The morning train is ready to leave the station.",
    "It follows the river past green fields and quiet villages.",
    "By evening, the passengers can see the ocean.",
)
CTC, LANGUAGE_MODEL = "facebook/wav2vec2-base-960h", "HuggingFaceTB/SmolLM2-135M-Instruct"
PCM = AudioFormat(encoding="s16le")


def load(model="openai/whisper-base", precision=None, language_model=None):
    """One of each for the whole run."""
    return _load(model, precision or "int8", language_model)


@functools.cache
def _load(model, precision, language_model):
    return Transcriber(
        ModelOptions(model=model, precision=precision, device="cpu", threads=1, language_model=language_model)
    )


@functools.cache
def _decoded(path):
    with open_audio(path) as audio:
        return np.frombuffer(b"".join(audio.chunks), "<f4")


def samples(start=0.0, end=None, path=SAMPLE):
    return _decoded(path)[round(start * 16000) : end and round(end * 16000)]


def silence(seconds):
    return np.zeros(round(seconds * 16000), dtype=np.float32)


def noise(seed):
    """A cough-like burst amid silence."""
    burst = np.convolve(np.random.default_rng(seed).standard_normal(8000), np.hanning(4 + 8 * seed), "same")
    burst *= 0.5 * np.exp(-np.arange(8000) / 2500) / np.abs(burst).max()
    return np.concatenate([silence(2), burst, silence(2)], dtype=np.float32)


def to_pcm(*parts):
    """The parts in turn, in the format `PCM`."""
    return (np.concatenate(parts).clip(-1, 1) * 32767).astype("<i2").tobytes()


def pcm(start=0.0, end=None):
    """The sample between two times, in the format `PCM`."""
    return to_pcm(samples(start, end))


def wav(data):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(data)
    return file.getvalue()


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def spoken(*texts):
    """The words of `texts`, without case or punctuation."""
    return re.findall(r"[a-z]+", " ".join(texts).lower())


def finals(events):
    return [event for event in events if isinstance(event, Final)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def idle(transcriber):
    return not transcriber._engine._scheduler.tasks


def patiently(transcriber, data):
    """100 ms at a time, each once the model is idle: speaking pace on a machine of unlimited speed."""
    for chunk in cut(data, 3200):
        yield chunk
        wait_until(lambda: idle(transcriber))


def results(events):
    return [replace(final, stats=Stats()) for final in finals(events)]


def finish(job):
    """Run a job that waits for nothing, and return its result."""
    while True:
        try:
            next(job)
        except StopIteration as stop:
            return stop.value
