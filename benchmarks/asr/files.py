"""File mode beside the peer. Each time runs from a path to its text, so it includes decoding the audio."""

import tempfile
import time
import wave
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.asr.corpus import Clip, error_rate
from benchmarks.asr.peer import Peer
from foretell import TranscribeOptions, Transcriber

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


def _ours(transcriber: Transcriber, lossy: Counter[str], *, detect: bool = False) -> Side:
    def transcribe(clip: Clip) -> str:
        options = TranscribeOptions(languages=() if detect else (clip.language,))
        transcript = transcriber.transcribe(clip.path, options)
        lossy.update(transcript.stats.lossy)
        return transcript.text

    return transcribe


def _report(clips: Sequence[Clip], sides: dict[str, Side]) -> dict[str, list[str]]:
    seconds, texts = race(clips, sides)
    fastest_peer = min(spent for name, spent in seconds.items() if name.startswith("peer"))
    for name, spent in seconds.items():
        print(
            f"  {name:28} {spent / len(clips):8.3f} s each {fastest_peer / spent:6.2f}x"
            f"   errors {error_rate(clips, texts[name]):6.2f}%"
        )
    return texts


def utterances(transcriber: Transcriber, peer: Peer, clips: Sequence[Clip]) -> None:
    print(f"{len(clips)} utterances, one at a time")
    lossy: Counter[str] = Counter()
    sides: dict[str, Side] = {
        "peer": lambda clip: peer.transcribe(clip.path, clip.language),
        "foretell": _ours(transcriber, lossy, detect=True),
    }
    _report(clips, sides)
    print(f"  lossy features that acted: {dict(lossy)}")


def varied(transcriber: Transcriber, peer: Peer, clips: Sequence[Clip]) -> None:
    for title, english in (("English", True), ("other languages", False)):
        chosen = [clip for clip in clips if (clip.language == "en") == english]
        print(f"{len(chosen)} varied clips, {title}")
        lossy: Counter[str] = Counter()
        sides: dict[str, Side] = {
            "peer": lambda clip: peer.transcribe(clip.path, clip.language),
            "foretell": _ours(transcriber, lossy),
            "foretell, detecting": _ours(transcriber, Counter(), detect=True),
        }
        texts = _report(chosen, sides)
        for language in sorted({clip.language for clip in chosen} - {"en"}):
            own = [i for i, clip in enumerate(chosen) if clip.language == language]
            rates = (error_rate([chosen[i] for i in own], [texts[name][i] for i in own]) for name in sides)
            print(f"    {language}: " + "  ".join(f"{rate:6.2f}%" for rate in rates))
        print(f"  lossy features that acted: {dict(lossy)}")


def long_file(transcriber: Transcriber, peer: Peer, clips: Sequence[Clip]) -> None:
    samples = np.concatenate([clip.samples() for clip in clips])
    print(f"The utterances joined into one file of {len(samples) / 16_000 / 60:.1f} minutes")
    with tempfile.TemporaryDirectory() as folder:
        joined = Clip(Path(folder, "long.wav"), " ".join(c.text for c in clips), "en", len(samples) / 16_000)
        with wave.open(str(joined.path), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes((samples * 32768).clip(-32768, 32767).astype("<i2").tobytes())
        sides: dict[str, Side] = {
            "peer, sequential": lambda clip: peer.transcribe(clip.path, "en"),
            "foretell": _ours(transcriber, Counter(), detect=True),
            "peer, with timestamps": lambda clip: peer.transcribe(clip.path, "en", "timestamps"),
            "peer, batched": lambda clip: peer.transcribe(clip.path, "en", "batched"),
        }
        _report([joined], sides)
