"""File mode beside the peer. Each time runs from a path to its text, so it includes decoding the audio."""

import tempfile
import time
import wave
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.asr.corpus import Clip, error_rate
from foretell import Transcriber
from foretell.api.events import UNSPACED_LANGUAGES

Side = Callable[[Clip], str]


def race(clips: Sequence[Clip], sides: dict[str, Side]) -> tuple[dict[str, float], dict[str, list[str]]]:
    """Every side on each clip in turn, with the first place rotating. Returns total seconds, and texts."""
    seconds, texts, order = dict.fromkeys(sides, 0.0), defaultdict(list), list(sides)
    for clip in clips:
        for name in order:
            time.sleep(0.05)  # lets the other side's threads stop spinning
            began = time.perf_counter()
            texts[name].append(sides[name](clip))
            seconds[name] += time.perf_counter() - began
        order.append(order.pop(0))
    return seconds, texts


def ours(transcriber: Transcriber, acted: Counter[str] | None = None) -> Side:
    """With default options, so it detects the language. `acted` counts the models and the lossy features."""

    def transcribe(clip: Clip) -> str:
        transcript = transcriber.transcribe(clip.path)
        if acted is not None:
            acted.update([*{segment.model for segment in transcript.segments}, *transcript.stats.lossy])
        return transcript.text

    return transcribe


def report(title: str, clips: Sequence[Clip], sides: dict[str, Side]) -> dict[str, list[str]]:
    """Speeds are against the first side."""
    seconds, texts = race(clips, sides)
    print(title)
    for name, spent in seconds.items():
        print(
            f"  {name:28} {spent / len(clips):8.3f} s each {next(iter(seconds.values())) / spent:6.2f}x"
            f"   errors {error_rate(clips, texts[name]):6.2f}%"
        )
    return texts


def varied(clips: Sequence[Clip], sides: dict[str, Side], parakeet: Side) -> None:
    """`parakeet` is the reference for the accuracy of each European language."""
    report("Varied clips, English", [clip for clip in clips if clip.language == "en"], sides)
    others = [clip for clip in clips if clip.language != "en"]
    texts = report("Varied clips, other languages", others, sides)
    for language in sorted({clip.language for clip in others}):
        own = [i for i, clip in enumerate(others) if clip.language == language]
        chosen = [others[i] for i in own]
        rates = [f"{error_rate(chosen, [texts[name][i] for i in own]):6.2f}%" for name in sides]
        if language not in UNSPACED_LANGUAGES:
            rates.append(f"  Parakeet in fp32: {error_rate(chosen, [*map(parakeet, chosen)]):.2f}%")
        print(f"    {language}: " + "  ".join(rates))


def long_file(clips: Sequence[Clip], sides: dict[str, Side]) -> None:
    samples = np.concatenate([clip.samples() for clip in clips])
    with tempfile.TemporaryDirectory() as folder:
        joined = Clip(Path(folder, "long.wav"), " ".join(c.text for c in clips), "en", len(samples) / 16_000)
        with wave.open(str(joined.path), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes((samples * 32768).clip(-32768, 32767).astype("<i2").tobytes())
        report(f"The utterances joined into one file of {joined.seconds / 60:.1f} minutes", [joined], sides)
