"""The bundled sample, and ways to stream it."""

import functools
import re
from pathlib import Path

import numpy as np

from foretell import AudioFormat, Final, ModelOptions, Transcriber
from foretell.media.source import open_audio

SAMPLE = Path(__file__).resolve().parents[1] / "examples" / "sample.ogg"
SENTENCES = (
    "The morning train is ready to leave the station.",
    "It follows the river past green fields and quiet villages.",
    "By evening, the passengers can see the ocean.",
)
PCM = AudioFormat(encoding="s16le")


@functools.cache
def load(model="openai/whisper-base", precision=None):
    """One of each for the whole run."""
    return Transcriber(ModelOptions(model=model, precision=precision, device="cpu"))


@functools.cache
def _decoded(path):
    with open_audio(path) as audio:
        return np.frombuffer(b"".join(audio.chunks), "<f4")


def samples(start=0.0, end=None, path=SAMPLE):
    return _decoded(path)[round(start * 16000) : end and round(end * 16000)]


def silence(seconds):
    return np.zeros(round(seconds * 16000), dtype=np.float32)


def to_pcm(*parts):
    """The parts in turn, in the format `PCM`."""
    return (np.concatenate(parts).clip(-1, 1) * 32767).astype("<i2").tobytes()


def pcm(start=0.0, end=None):
    """The sample between two times, in the format `PCM`."""
    return to_pcm(samples(start, end))


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def spoken(*texts):
    """The words of `texts`, without case or punctuation."""
    return re.findall(r"[a-z]+", " ".join(texts).lower())


def finals(events):
    return [event for event in events if isinstance(event, Final)]
