"""Sentences said under several rules in turn, and what Whisper makes of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import intervals
from benchmarks.asr.corpus import count_errors
from foretell import Audio, AudioFormat, Speaker, SpeakOptions, Spoken, Stats, TranscribeOptions, Transcriber
from foretell.decoding.engine import Job
from foretell.decoding.rules import Groups
from foretell.kernels import GroupTable, select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.training.tts.corpus import Reader, spoken
from foretell.tts import groups


class Take(NamedTuple):
    samples: np.ndarray
    rate: int
    stats: Stats = Stats()
    runaway: bool = False


Mode = Callable[[str, int], Take]
"""From a sentence and a seed."""


def speaking(speaker: Speaker, table: GroupTable | None = None, **options: object) -> Mode:
    """`table` stands in for the calibrated groups."""
    rules = speaker._synthesizer.drafts.rules

    def say(text: str, seed: int) -> Take:
        own = rules.get("groups")
        if table is not None:
            rules["groups"] = Groups(table, own.draft_size)
        events = list(speaker.speak(text, SpeakOptions(seed=seed, **options)))
        rules["groups"] = own
        pieces, ends = ([event for event in events if isinstance(event, kind)] for kind in (Audio, Spoken))
        samples = np.frombuffer(b"".join(piece.pcm for piece in pieces), "<i2")
        stats = sum((end.stats for end in ends), Stats())
        return Take(samples, pieces[0].sample_rate, stats, any(end.status == "runaway" for end in ends))

    return say


def table_of(speaker: Speaker, size: int | None, *, shuffled: bool = False) -> tuple[GroupTable, list[float]]:
    """Groups of a mean size, or the calibrated ones. Shuffling the codes keeps every size and overlap."""
    model, network = speaker._synthesizer.model, speaker._synthesizer.drafts.network
    vectors = groups.directions(model)
    thresholds = network.thresholds if size is None else groups.thresholds_for(vectors, size)
    if shuffled:
        vectors = vectors[:, torch.randperm(vectors.shape[1], generator=torch.Generator().manual_seed(0))]
    return GroupTable(*groups.build(vectors, thresholds), model.vocabulary), thresholds


def training_voice(speaker: Speaker, threads: int) -> Mode:
    """piper, through the codec."""
    layout, codec = speaker._synthesizer.model.layout, speaker._synthesizer.codec
    reader = Reader(
        Checkpoint(layout.codec, vocabulary=False), layout.slots, select_backend("cpu", "fp32", threads)
    )

    def job(text: str, seed: int) -> Job[Take]:
        yield
        samples = codec.start().push(reader.read(spoken(text), seed), last=True)
        return Take(samples.numpy(), codec.sample_rate)

    return lambda text, seed: speaker._engine.submit(job(text, seed)).result()


def run(modes: Mapping[str, Mode], texts: Sequence[str]) -> dict[str, list[Take]]:
    takes = [[mode(text, seed) for mode in modes.values()] for seed, text in enumerate(texts)]
    return dict(zip(modes, map(list, zip(*takes, strict=True)), strict=True))


def errors(whisper: Transcriber, texts: Sequence[str], takes: Sequence[Take]) -> intervals.Counts:
    """Both sides are read aloud first, so that `6:15` and `six fifteen` are the same to the normalizer."""
    options = TranscribeOptions(languages=("en",))
    heard = (
        whisper.transcribe(take.samples, options, AudioFormat(sample_rate=take.rate)).text for take in takes
    )
    return [
        count_errors(*(" ".join(spoken(side)) for side in pair)) for pair in zip(texts, heard, strict=True)
    ]


def acceptance(takes: Sequence[Take]) -> intervals.Counts:
    return [(take.stats.tokens, take.stats.passes) for take in takes]


def speed(takes: Sequence[Take], plain: Sequence[Take], field: str = "decode_seconds") -> intervals.Counts:
    """Token for token, since lengths differ."""
    pairs = ((take.stats, other.stats) for take, other in zip(takes, plain, strict=True))
    return [(getattr(b, field) / b.tokens * a.tokens, getattr(a, field)) for a, b in pairs]
