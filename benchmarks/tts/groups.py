"""Acceptance by group: its speed and word errors, against exact acceptance with the same texts and seeds."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import intervals
from benchmarks.asr.corpus import count_errors
from benchmarks.tts.synthesis import Synthesis, say
from foretell import ModelOptions, Speaker, TranscribeOptions, Transcriber
from foretell.decoding.jobs import Job
from foretell.decoding.rules import Groups
from foretell.kernels import GroupTable, select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.training.tts.corpus import PiperTeacher
from foretell.training.tts.reports import sample_reports, spoken_words
from foretell.tts import groups
from foretell.tts.codecs import CodecState
from foretell.tts.synthesis import Synthesizer

_STREAMS = 16  # at a time, which share the model's batches
_TIMED = 20  # sentences, said one at a time by each rule in turn


def compare(model: ModelOptions, arguments: argparse.Namespace) -> None:
    texts = sample_reports(arguments.sentences, arguments.seed, unseen=True)
    asr = ModelOptions(model="openai/whisper-base", threads=model.threads)
    with Speaker(model) as speaker, Transcriber(asr) as whisper, ThreadPoolExecutor(_STREAMS) as pool:
        synthesizer = speaker._catalogue.default
        tables = {"exact": None} | dict(_table(synthesizer, size) for size in arguments.sizes or [None])
        if arguments.random:
            tables["random groups"] = _table(synthesizer, None, shuffled=True)[1]

        def speak(name: str, seeds: Sequence[int]) -> list[Synthesis]:
            if table := tables[name]:
                synthesizer.draft_model.rules["groups"] = Groups(table, synthesizer.draft_model.depth)
            accept = "groups" if table else "exact"
            return [*pool.map(lambda seed: say(speaker, texts[seed], seed=seed, accept=accept), seeds)]

        def score(results: Sequence[Synthesis]) -> intervals.Counts:
            return [*pool.map(lambda text, result: _word_errors(whisper, text, result), texts, results)]

        plain, timed = list[Synthesis](), {name: list[Synthesis]() for name in tables}
        for seed, text in enumerate(texts[:_TIMED]):
            plain.append(say(speaker, text, seed=seed, draft="none"))
            for name in tables:
                timed[name] += speak(name, [seed])
        errors, passes, points = {}, {}, {}
        for name in tables:
            results, decoding = speak(name, range(len(texts))), _speed(timed[name], plain, "decode_seconds")
            errors[name], passes[name] = score(results), [(r.stats.tokens, r.stats.passes) for r in results]
            runaways = sum(result.failed for result in results)
            print(f"{name}: WER {intervals.ratio(errors[name], 100)}%; {runaways} ran away")
            print(f"  {intervals.ratio(passes[name])} tokens a pass")
            print(f"  against plain sampling: decoding {intervals.ratio(decoding)}x", end=", ")
            print(f"with the codec {intervals.ratio(_speed(timed[name], plain, 'seconds'))}x")
            if name != "exact":
                print(
                    f"  against exact: {intervals.change(passes[name], passes['exact'])}% tokens a pass",
                    end=", ",
                )
                print(f"WER {intervals.difference(errors[name], errors['exact'])} points")
            points[name] = _pooled(decoding), 100 * _pooled(errors[name])
        if arguments.teacher:
            teacher = speaker._engine.submit(_teacher(synthesizer, texts)).result()
            print(f"Piper through the codec: WER {intervals.ratio(score(teacher), 100)}%")
    if arguments.plot:
        from benchmarks.tts import plot

        others = {name: points.pop(name) for name in ("exact", "random groups") if name in points}
        plot.draw(arguments.plot, points, others)


def _table(synthesizer: Synthesizer, size: int | None, *, shuffled: bool = False) -> tuple[str, GroupTable]:
    """Groups of a typical size, or the calibrated ones. Shuffling the codes keeps every size and overlap."""
    embeddings = groups.code_embeddings(synthesizer.model)
    thresholds = groups.find_thresholds(embeddings, size) if size else synthesizer.draft_model.thresholds
    if shuffled:
        embeddings = embeddings[:, torch.randperm(embeddings.shape[1], generator=torch.manual_seed(0))]
    name = f"groups{f' of {size}' if size else ''} ({', '.join(f'{t:.2f}' for t in thresholds)})"
    return name, GroupTable(*groups.build_groups(embeddings, thresholds), synthesizer.model.vocab_size)


def _teacher(synthesizer: Synthesizer, texts: Sequence[str]) -> Job[list[Synthesis]]:
    """The speech that the voice was trained on: Piper's, through the same codebooks."""
    yield
    layout, codec = synthesizer.model.layout, synthesizer.codec
    backend = select_backend("cpu", "fp32", synthesizer.model.backend.threads)
    teacher = PiperTeacher(Checkpoint(layout.codec, vocabulary=False), layout.num_codebooks, backend)
    codes = (teacher.encode(spoken_words(text), seed) for seed, text in enumerate(texts))
    return [
        Synthesis(codec.decode(each, CodecState(), last=True).numpy(), codec.sample_rate) for each in codes
    ]


def _word_errors(whisper: Transcriber, text: str, result: Synthesis) -> tuple[int, int]:
    """Both sides are spelled out, so that `6:15` is `six fifteen`. No word counts as two errors."""
    heard = result.transcribe(whisper, TranscribeOptions(languages=("en",)))
    errors, words = count_errors(*(" ".join(spoken_words(side)) for side in (text, heard)))
    return min(errors, words), words


def _speed(results: Sequence[Synthesis], plain: Sequence[Synthesis], field: str) -> intervals.Counts:
    """Plain sampling's time for as many tokens, and the time taken. Lengths differ between rules."""
    pairs = ((result.stats, other.stats) for result, other in zip(results, plain, strict=True))
    return [(getattr(b, field) / b.tokens * a.tokens, getattr(a, field)) for a, b in pairs]


def _pooled(counts: intervals.Counts) -> float:
    above, below = map(sum, zip(*counts, strict=True))
    return above / below
