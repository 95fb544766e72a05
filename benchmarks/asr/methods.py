"""Each method of recognition, on and off. These count errors, so only `trees` needs a quiet machine."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks import intervals
from benchmarks.asr.corpus import Clip, count_errors
from benchmarks.asr.rare import RareWords
from foretell import ModelOptions, TranscribeOptions, Transcriber, Transcript
from foretell.asr.ctc import recognizer as ctc_recognizer
from foretell.asr.ctc.label_context import BlockCorrector
from foretell.asr.ctc.search import collapse
from foretell.asr.fusion import Candidate, Fusion, PrefixTree
from foretell.asr.loading import load_recognizer
from foretell.asr.parakeet.model import Parakeet
from foretell.asr.segmenter import Segmenter
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.jobs import Job
from foretell.decoding.loop import verify
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import LlamaState

CTC, LANGUAGE_MODEL = "facebook/wav2vec2-base-960h", "HuggingFaceTB/SmolLM2-135M-Instruct"

_PLAIN = TranscribeOptions(languages=("en",), fusion_seconds=0)
_FUSED = replace(_PLAIN, fusion_seconds=600)


class Table:
    """Rows of error rates and their changes from earlier rows, on all of the clips and on each folder's."""

    def __init__(self, title: str, clips: Sequence[Clip]) -> None:
        self._clips, self._counts = clips, dict[str, np.ndarray]()
        folders = np.array([clip.path.parent.name for clip in clips])
        self._columns = {name: folders == name for name in dict.fromkeys(folders)}
        if len(self._columns) > 1:
            self._columns = {"all": np.full(len(clips), True), **self._columns}
        print(title)
        self._print("", [f"{name}, {chosen.sum()} clips" for name, chosen in self._columns.items()])

    def row(self, name: str, texts: Sequence[str], *baselines: str) -> None:
        counts = [count_errors(clip.text, text) for clip, text in zip(self._clips, texts, strict=True)]
        self._counts[name] = np.array(counts)
        self._print(f"{name}, WER", [intervals.ratio(own, 100) for own in self._by_column(name)])
        for other in baselines:
            pairs = zip(self._by_column(name), self._by_column(other), strict=True)
            self._print(f"  against {other}, %", [intervals.change(*pair) for pair in pairs])

    def _by_column(self, name: str) -> list[intervals.Counts]:
        return [self._counts[name][chosen].tolist() for chosen in self._columns.values()]

    def _print(self, label: str, cells: Sequence[str]) -> None:
        print(f"  {label:32}{''.join(f'{cell:25}' for cell in cells)}".rstrip(), flush=True)


def search(model: ModelOptions, clips: Sequence[Clip]) -> None:
    """Beam search and fusion, with one model of any family."""
    with Transcriber(replace(model, language_model=LANGUAGE_MODEL)) as transcriber, _encoders_once():
        _search_rows(Table(transcriber.info.model, clips), transcriber, clips)


def ctc(model: ModelOptions, clips: Sequence[Clip]) -> None:
    """The same for wav2vec2, and then its live finals and partials."""
    model, table = replace(model, model=CTC), Table(CTC, clips)
    with Transcriber(replace(model, language_model=LANGUAGE_MODEL)) as transcriber, _encoders_once():
        _search_rows(table, transcriber, clips)
        with mock.patch.object(ctc_recognizer.BlockStream, "encode", return_value=()):  # finals need none
            table.row("live finals", [_text(transcriber, c, _PLAIN, live=True) for c in clips], "greedy")
    without_head, with_head = zip(*_settled_texts(model, clips), strict=True)
    table.row("partials, no head", without_head)
    table.row("partials, label context", with_head, "partials, no head", "live finals")


def hot_words(model: ModelOptions, clips: Sequence[Clip], rare: RareWords) -> None:
    for name in dict.fromkeys((model.model, CTC)):
        with Transcriber(replace(model, model=name)) as transcriber, _encoders_once():
            table = Table(transcriber.info.model, clips)
            table.row("greedy", plain := [_text(transcriber, clip, _PLAIN) for clip in clips])
            texts = [_text(transcriber, c, replace(_PLAIN, hot_words=rare.hot_words(c))) for c in clips]
            table.row("hot words", texts, "greedy")
            rare.report(plain, texts)


def trees(model: ModelOptions, clips: Sequence[Clip]) -> None:
    """The speed of fusion's prefix tree, on wav2vec2's hypotheses."""
    with Transcriber(replace(model, model=CTC, language_model=LANGUAGE_MODEL)) as transcriber, _race_trees():
        for clip in clips:
            _text(transcriber, clip, _FUSED)


def _text(transcriber: Transcriber, clip: Clip, options: TranscribeOptions, live: bool = False) -> str:
    events = transcriber.stream([clip.path.read_bytes()], options=options, live=live)
    return Transcript.from_events(events).text


def _search_rows(table: Table, transcriber: Transcriber, clips: Sequence[Clip]) -> None:
    """One search gives two rows, because the beam's own text is the first of fusion's candidates."""
    table.row("greedy", [_text(transcriber, clip, _PLAIN) for clip in clips])
    beam, fused = [], []
    for clip in clips:
        with mock.patch.object(Fusion, "choose", autospec=True, side_effect=Fusion.choose) as choose:
            fused.append(_text(transcriber, clip, _FUSED))
        firsts: list[Candidate] = [call.args[1][0] for call in choose.call_args_list]
        beam.append(" ".join(candidate.text for candidate in firsts))
    table.row("beam", beam, "greedy")
    table.row("beam and fusion", fused, "beam", "greedy")


@torch.inference_mode()
def _settled_texts(model: ModelOptions, clips: Sequence[Clip]) -> Iterator[tuple[str, str]]:
    """What each clip's partials would settle if they ran to its end: without the head, and with it."""
    backend = select_backend(model.device, model.precision, model.threads)
    backend.claim_threads()
    recognizer = load_recognizer(Checkpoint(CTC), backend, model).recognizer
    assert isinstance(recognizer, ctc_recognizer.CtcRecognizer)
    assert recognizer.label_context is not None
    tokenizer, config = recognizer.tokenizer, recognizer.open(_PLAIN, live=True).segmenter_config

    def text(blocks: list[Tensor]) -> str:
        path = torch.cat(blocks).argmax(1).tolist()
        return tokenizer.decode(collapse(path, tokenizer.blank, tokenizer.blank)) + " "

    for clip in clips:
        segmenter, without_head, with_head = Segmenter(config), "", ""
        for utterance in segmenter.push(clip.samples()) + segmenter.flush():
            if utterance.is_faint:  # it gets no partials
                continue
            step = partial(recognizer.block_encoder().step, utterance.samples, ended=True)
            windows, correct = [*iter(step, None)], BlockCorrector(recognizer.label_context.head)
            without_head += text([window.logits[: window.size] for window in windows])
            with_head += text([correct(window)[: window.size] for window in windows])
        yield without_head, with_head


@contextmanager
def _encoders_once() -> Iterator[None]:
    """Rows share an encoder's output for the same audio. Whisper's is a small part of its rows' work."""
    outputs: dict[int, Tensor] = {}

    def once(model: Any) -> Any:
        encode = model.encode

        def cached(self: object, samples: np.ndarray, *rest: Any) -> Job[Tensor]:
            if (key := hash(samples.tobytes())) not in outputs:
                outputs[key] = yield from encode(self, samples, *rest)
            return outputs[key]

        return mock.patch.object(model, "encode", cached)

    with once(ctc_recognizer.CtcRecognizer), once(Parakeet):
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
    seconds = np.mean(times, 0)[1]
    print(f"    {len(times)} trees of {seconds:.3f} s: {intervals.ratio(times)}x a batch's speed")
