"""Synthesizing sentences under several acceptance rules in turn, and scoring them with Whisper."""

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
from foretell.training.tts.corpus import PiperTeacher
from foretell.training.tts.reports import spoken_words
from foretell.tts import groups
from foretell.tts.codecs import CodecState


class Synthesis(NamedTuple):
    samples: np.ndarray
    rate: int
    stats: Stats = Stats()
    runaway: bool = False


Mode = Callable[[str, int], Synthesis]
"""Synthesizes a sentence with a seed."""


def rule_mode(speaker: Speaker, table: GroupTable | None = None, **options: object) -> Mode:
    """`table` stands in for the calibrated groups."""
    rules = speaker._synthesizer.draft_model.rules

    def say(text: str, seed: int) -> Synthesis:
        own = rules.get("groups")
        if table is not None:
            rules["groups"] = Groups(table, own.draft_size)
        events = list(speaker.speak(text, SpeakOptions(seed=seed, **options)))
        rules["groups"] = own
        pieces, ends = ([event for event in events if isinstance(event, kind)] for kind in (Audio, Spoken))
        samples = np.frombuffer(b"".join(piece.pcm for piece in pieces), "<i2")
        stats = sum((end.stats for end in ends), Stats())
        return Synthesis(samples, pieces[0].sample_rate, stats, any(end.status == "runaway" for end in ends))

    return say


def group_table(
    speaker: Speaker, size: int | None, *, shuffled: bool = False
) -> tuple[GroupTable, list[float]]:
    """Groups of a mean size, or the calibrated ones. Shuffling the codes keeps every size and overlap."""
    model, draft_model = speaker._synthesizer.model, speaker._synthesizer.draft_model
    embeddings = groups.code_embeddings(model)
    thresholds = draft_model.thresholds if size is None else groups.find_thresholds(embeddings, size)
    if shuffled:
        order = torch.randperm(embeddings.shape[1], generator=torch.Generator().manual_seed(0))
        embeddings = embeddings[:, order]
    return GroupTable(*groups.build_groups(embeddings, thresholds), model.vocab_size), thresholds


def teacher_mode(speaker: Speaker, threads: int) -> Mode:
    """The speech that the voice was trained on: piper's, through the same codebooks."""
    layout, codec = speaker._synthesizer.model.layout, speaker._synthesizer.codec
    teacher = PiperTeacher(
        Checkpoint(layout.codec, vocabulary=False),
        layout.num_codebooks,
        select_backend("cpu", "fp32", threads),
    )

    def job(text: str, seed: int) -> Job[Synthesis]:
        yield
        samples = codec.decode(teacher.encode(spoken_words(text), seed), CodecState(), last=True)
        return Synthesis(samples.numpy(), codec.sample_rate)

    return lambda text, seed: speaker._engine.submit(job(text, seed)).result()


def run(modes: Mapping[str, Mode], texts: Sequence[str]) -> dict[str, list[Synthesis]]:
    results = [[mode(text, seed) for mode in modes.values()] for seed, text in enumerate(texts)]
    return dict(zip(modes, map(list, zip(*results, strict=True)), strict=True))


def word_errors(whisper: Transcriber, texts: Sequence[str], results: Sequence[Synthesis]) -> intervals.Counts:
    """Both sides are spelled out first, so that `6:15` and `six fifteen` are the same to the normalizer."""
    options = TranscribeOptions(languages=("en",))
    transcripts = (
        whisper.transcribe(result.samples, options, AudioFormat(sample_rate=result.rate)).text
        for result in results
    )
    return [
        count_errors(*(" ".join(spoken_words(side)) for side in pair))
        for pair in zip(texts, transcripts, strict=True)
    ]


def acceptance(results: Sequence[Synthesis]) -> intervals.Counts:
    return [(result.stats.tokens, result.stats.passes) for result in results]


def speed(
    results: Sequence[Synthesis], plain: Sequence[Synthesis], field: str = "decode_seconds"
) -> intervals.Counts:
    """Plain decoding's time for as many tokens, and the time taken. Lengths differ between rules."""
    pairs = ((result.stats, other.stats) for result, other in zip(results, plain, strict=True))
    return [(getattr(b, field) / b.tokens * a.tokens, getattr(a, field)) for a, b in pairs]
