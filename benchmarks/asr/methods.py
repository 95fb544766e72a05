"""Each method of recognition, on and off. These count errors, so only `trees` needs a quiet machine."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import intervals
from benchmarks.asr.corpus import Clip, count_errors
from benchmarks.asr.rare import RareWords
from foretell import ModelOptions, TranscribeOptions, Transcriber, Transcript
from foretell.asr.ctc import recognizer
from foretell.asr.ctc.label_context import BlockCorrector
from foretell.asr.fusion import Fusion, PrefixTree
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.loop import verify
from foretell.models.llama import LlamaState
from foretell.models.wav2vec2 import BlockEncoder, Wav2Vec2

CTC, LANGUAGE_MODEL = "facebook/wav2vec2-base-960h", "HuggingFaceTB/SmolLM2-135M-Instruct"

_PLAIN = TranscribeOptions(languages=("en",), fusion_seconds=0)
_FUSED = replace(_PLAIN, fusion_seconds=600)


class Table:
    """Rows of error rates, each with its change from an earlier row."""

    def __init__(self, transcriber: Transcriber, clips: Sequence[Clip], rare: RareWords) -> None:
        self._transcriber, self._clips, self._rare = transcriber, clips, rare
        self._texts: dict[str, list[str]] = {}

    def row(
        self, name: str, options: TranscribeOptions, *beside: str, live: bool = False, hot: bool = False
    ) -> None:
        self._texts[name], seconds = [], 0.0
        for clip in self._clips:
            own = replace(options, hot_words=self._rare.hot_words(clip)) if hot else options
            events = self._transcriber.stream([clip.path.read_bytes()], options=own, live=live)
            transcript = Transcript.from_events(events)
            self._texts[name].append(transcript.text)
            seconds += transcript.stats.seconds
        work = seconds / sum(clip.seconds for clip in self._clips)
        print(f"  {name:34} WER {intervals.ratio(self._counts(name), 100)}, {work:.3f} s of work a second")
        for other in beside:
            print(f"    errors against {other}: {intervals.change(self._counts(name), self._counts(other))}%")
        if hot:
            self._rare.report(self._texts[beside[0]], self._texts[name])

    def _counts(self, name: str) -> intervals.Counts:
        return [
            count_errors(clip.text, text) for clip, text in zip(self._clips, self._texts[name], strict=True)
        ]


def whisper(model: ModelOptions, clips: Sequence[Clip], rare: RareWords) -> None:
    print(f"{len(clips)} clips, {model.model}")
    with Transcriber(replace(model, language_model=LANGUAGE_MODEL)) as transcriber:
        table = Table(transcriber, clips, rare)
        table.row("greedy", _PLAIN)
        table.row("beam", replace(_PLAIN, beam=4), "greedy")
        table.row("beam, fusion", _FUSED, "beam")
        table.row("beam, hot words", _PLAIN, "greedy", hot=True)


def ctc(model: ModelOptions, clips: Sequence[Clip], rare: RareWords) -> None:
    print(f"{len(clips)} clips, {CTC}; the acoustic model runs only in the first row of a kind")
    options = replace(model, model=CTC, language_model=LANGUAGE_MODEL)
    with Transcriber(options) as transcriber, _acoustics_once():
        table, beam = Table(transcriber, clips, rare), replace(_PLAIN, beam=recognizer.DEFAULT_BEAM)
        table.row("whole", _PLAIN)
        table.row("whole, beam", beam, "whole")
        with _race_trees():
            table.row("whole, beam, fusion", _FUSED, "whole, beam")
        table.row("whole, hot words", _PLAIN, "whole", hot=True)
        table.row("blocks, label context", _PLAIN, "whole", live=True)
        table.row("blocks, no head", replace(_PLAIN, label_context=False), "whole", live=True)
        with mock.patch.object(recognizer, "BlockCorrector", partial(BlockCorrector, ablate_labels=True)):
            table.row("blocks, history blanked", _PLAIN, live=True)
        table.row(
            "blocks, label context, again", _PLAIN, "blocks, history blanked", "blocks, no head", live=True
        )
        table.row("blocks, beam", beam, "blocks, label context", live=True)
        table.row("blocks, beam, fusion", _FUSED, "blocks, beam", "whole", live=True)
        table.row("blocks, hot words", _PLAIN, "blocks, label context", live=True, hot=True)


@contextmanager
def _acoustics_once() -> Iterator[None]:
    """Rows share the frozen model's output, which does not depend on their options."""
    whole, step, kept = Wav2Vec2.encode, BlockEncoder.step, dict[object, Any]()

    def whole_once(self: Wav2Vec2, samples: np.ndarray) -> Generator[None, None, Any]:
        if (key := hash(samples.tobytes())) not in kept:
            kept[key] = yield from whole(self, samples)
        return kept[key]

    def step_once(self: BlockEncoder, samples: np.ndarray, ended: bool) -> Any:
        if not ended:
            return None  # no partials
        key = (hash(samples.tobytes()), self.done)
        if key in kept:
            self.done += kept[key].size
            return kept[key]
        return kept.setdefault(key, step(self, samples, ended))

    with (
        mock.patch.object(Wav2Vec2, "encode", whole_once),
        mock.patch.object(BlockEncoder, "step", step_once),
    ):
        yield


@contextmanager
def _race_trees() -> Iterator[None]:
    """Time every fourth tree beside an unpadded batch of the same texts, on the same cached context."""
    score, calls, times = Fusion.score, list[None](), list[tuple[float, float]]()

    def timed(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def raced(self: Fusion, state: LlamaState, context: Sequence[int], tree: PrefixTree) -> list[float]:
        calls.append(None)
        if len(calls) % 4 == 0:
            chains, paths = Draft(), []
            for path in tree.paths:
                paths.append(nodes := [ROOT])
                for token in (*tree.shared, *(tree.draft.tokens[node] for node in path)):
                    nodes.append(chains.add(token, nodes[-1], 1.0))
            own = self.model.reserve(len(context) + len(chains))
            verify(self.model, [(own, list(context), Draft())])
            own.cache.length = len(context) - 1
            batch = PrefixTree([], chains, [nodes[1:] for nodes in paths])
            times.append(
                (
                    timed(partial(score, self, own, context, batch)),
                    timed(partial(score, self, own, context, tree)),
                )
            )
            self.model.release(own)
        return score(self, state, context, tree)

    with mock.patch.object(Fusion, "score", raced):
        yield
    print(
        f"    {len(times)} trees of {np.mean(times, 0)[1]:.3f} s: {intervals.ratio(times)}x a batch's speed"
    )
