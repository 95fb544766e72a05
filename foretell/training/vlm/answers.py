"""Makes the drafter's training data: the target answers questions about each picture, and is recorded."""

import json
import logging
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import rms_norm

from foretell.api.errors import InputError
from foretell.api.vision import DescribeOptions
from foretell.decoding.draft import Draft
from foretell.decoding.drafters.recycling import top_tokens
from foretell.decoding.engine import Engine
from foretell.decoding.generation import Generation, StopPolicy
from foretell.decoding.grammar import GrammarCompiler
from foretell.decoding.jobs import AwaitJobs, Decode, Job, when_free
from foretell.media.picture import load_picture
from foretell.models.cache import KVCache
from foretell.models.weights import quantize_rows
from foretell.training.data import Tensors, cache_path, load_examples, progress, save_examples
from foretell.training.vlm.questions import (
    Question,
    Questions,
    about_document,
    about_photo_fields,
    about_photos,
)
from foretell.vlm.family import ImageEmbeddings, Turn
from foretell.vlm.images import EncoderCache, ImageInput, TileOptions
from foretell.vlm.instructions import format_instructions
from foretell.vlm.model import PrefillOutput, VisionLanguageModel, reusable_rows

logger = logging.getLogger(__name__)

KV_ROWS = 32_768
DOCUMENTS = "documents"
"""The name of a folder whose pictures are pages to be read."""

_TOP_K = 24  # logits that are kept at each position
_BATCH_PICTURES = 16  # pictures whose answers are decoded together
_TILED, _WITH_SCHEMAS, _MULTI_IMAGE = 0.025, 0.125, 0.06  # shares of the photographs
_TILED_DOCUMENTS = 0.3  # Of the others, one square is read, which is as sharp and costs one tile.
_MAX_TILES = 5
_MAX_TOKENS = (112, 112, 112, 144, 144, 288)
_REPEAT = 20  # An answer ends once it repeats so many tokens: a loop teaches nothing more.
_TEMPERATURES = (0.0, 0.0, 0.5, 0.7)  # greedy answers about one image repeat each other


def generate_answers(model: VisionLanguageModel, sources: Sequence[Path], cache: Path) -> list[list[Tensors]]:
    """The answers about each readable picture. Those that are not cached are decoded in one batch."""
    paths = {cache_path(cache / DOCUMENTS if _is_document(s) else cache, s): s for s in sources}
    missing = {path: source for path, source in paths.items() if not path.exists()}
    running: set[Future[None]] = set()
    with Engine() as engine:
        asker = _Asker(model, engine)
        for path, source in progress(missing.items(), f"Asked about %d of {len(missing)} new pictures"):
            try:
                running.add(asker.ask(source, path))
            except InputError as error:
                logger.warning("Skipping a file: %s", error)
            if len(running) == _BATCH_PICTURES:
                running.remove(done := wait(running, return_when=FIRST_COMPLETED).done.pop())
                done.result()
        for future in running:
            future.result()
    return [load_examples(path) for path in paths if path.exists()]


def _is_document(source: Path) -> bool:
    return DOCUMENTS in source.parts[-2:-1]


class _Answer(StopPolicy):
    """One answer that is being generated. As its own logit rule, it samples and records the top logits."""

    def __init__(self, generation: Generation, prefill: PrefillOutput, shared: int, rng: Random) -> None:
        """The first `shared` rows are those of the image's first answer, which alone stores them."""
        self.generation, self._prefill, self._shared = generation, prefill, shared
        self._rng, self._temperature = rng, rng.choice(_TEMPERATURES)
        self._tokens, self._logits = list[Tensor](), list[Tensor]()
        self._grammar, generation.logit_rule = generation.logit_rule, self
        self._runs, generation.stop_policy = set[tuple[int, ...]](), self

    def __call__(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        if self._grammar is not None:
            self._grammar(logits, output, draft)
        (values,), (tokens,) = top_tokens(logits, _TOP_K)
        self._tokens.append(tokens)
        self._logits.append(values - values[0])
        if self._temperature:  # The loop decodes greedily, so the sampled token is made the argmax.
            weights = (self._logits[-1] / self._temperature).exp().tolist()
            logits[0, self._rng.choices(tokens.tolist(), weights)[0]] = values[0] + 1

    def stop_at_token(self, output: list[int]) -> bool:
        repeats = (run := tuple(output[-_REPEAT:])) in self._runs
        self._runs.add(run)
        return repeats

    def to_tensors(self) -> Tensors:
        features = torch.cat([self._prefill.features, torch.stack(self.generation.features)]).float()
        # Each column gets a scale, since a few are far larger than the rest.
        columns, scales = quantize_rows(rms_norm(features, features.shape[-1:]).flatten(1).T)
        return {
            "tokens": torch.tensor(self.generation.tokens, dtype=torch.int32),
            "shared": torch.tensor(self._shared),
            "features": columns.T,
            "scales": scales.T,
            "attention": self._prefill.attention,
            "likeliest": torch.stack(self._tokens).int(),
            "logits": torch.stack(self._logits).half(),
        }


class _Prefix(NamedTuple):
    """The KV rows of a picture's first answer, with which its other answers start."""

    cache: KVCache
    keys: Sequence[Hashable]


class _Asker:
    """Puts questions to the model, as jobs on an engine."""

    def __init__(self, model: VisionLanguageModel, engine: Engine) -> None:
        self._model, self._engine, config = model, engine, model.decoder.config
        tokenizer = model.checkpoint.folder / "tokenizer.json"
        self._grammars = GrammarCompiler(tokenizer, config.vocab_size, config.end_tokens)
        self._previous: deque[ImageEmbeddings] = deque(maxlen=2)
        self._cache = EncoderCache(model.family, _MAX_TILES)

    def ask(self, source: Path, path: Path) -> Future[None]:
        """Encode the picture, and start the job that saves its answers to `path`."""
        picture, rng = load_picture(source), Random(path.name)
        draw, is_document = rng.random(), _is_document(source)
        tiled = draw < (_TILED_DOCUMENTS if is_document else _TILED)
        if is_document and not tiled:
            picture = _random_square(picture, rng)
        tiling = TileOptions(_MAX_TILES if tiled else 1, adaptive=is_document, merge_blank=True)
        images = [self._engine.submit(self._encode(self._cache.prepare(picture, tiling))).result()]
        if is_document:
            questions = about_document(rng)
        else:
            earlier = list(self._previous)[rng.randrange(2) :] if draw > 1 - _MULTI_IMAGE else []
            self._previous.append(ImageEmbeddings(images[0].keys[-1:], images[0].tiles[-1:], 0))
            images, with_schemas = [*earlier, *images], 0 <= draw - _TILED < _WITH_SCHEMAS
            questions = about_photo_fields(rng) if with_schemas else about_photos(rng, len(images))
        return self._engine.submit(self._record(images, questions, rng, path))

    def _encode(self, image: ImageInput) -> Job[ImageEmbeddings]:
        self._model.backend.claim_threads()
        yield from image.encode()
        return image.embeddings()

    def _record(
        self, images: Sequence[ImageEmbeddings], questions: Questions, rng: Random, path: Path
    ) -> Job[None]:
        model, (opening, *others) = self._model, questions.openings

        def submit(turns: list[Turn], question: Question, prefix: _Prefix) -> Future[Tensors]:
            return self._engine.submit(self._answer(turns, question, Random(rng.random()), prefix))

        turn = _user_turn(images, opening)
        first = yield from self._prefill([turn], opening, Random(rng.random()))
        cache, keys = first.generation.state.cache, model.tokenize([turn]).keys
        futures = [submit([_user_turn(images, each)], each, _Prefix(cache, keys)) for each in others]
        yield Decode(model.loop, first.generation)

        output = first.generation.output
        history = [turn, Turn("assistant", [model.tokenizer.decode(output).strip()])]
        prefix = _Prefix(cache, [*keys, *output[:-1]])
        futures += [submit([*history, _user_turn([], each)], each, prefix) for each in questions.follow_ups]
        yield AwaitJobs(futures)
        model.decoder.pool.release(cache)
        save_examples(path, [first.to_tensors(), *(future.result() for future in futures)])

    def _answer(self, turns: list[Turn], question: Question, rng: Random, prefix: _Prefix) -> Job[Tensors]:
        answer = yield from self._prefill(turns, question, rng, prefix)
        yield Decode(self._model.loop, answer.generation)
        self._model.decoder.pool.release(answer.generation.state.cache)
        return answer.to_tensors()

    def _prefill(
        self, turns: list[Turn], question: Question, rng: Random, prefix: _Prefix | None = None
    ) -> Job[_Answer]:
        decoder, prompt, limit = self._model.decoder, self._model.tokenize(turns), rng.choice(_MAX_TOKENS)
        state = yield from when_free(decoder.pool, lambda: decoder.reserve(len(prompt.tokens) + limit))
        shared = reusable_rows(prompt, prefix.keys) if prefix else 0
        if prefix:
            decoder.pool.copy(prefix.cache, state.cache, shared)
        prefill, ends = (yield from self._model.prefill(state, prompt)), decoder.config.end_tokens
        generation = Generation(state=state, prompt=prompt.tokens, max_tokens=limit, end_tokens=ends)
        if question.schema:
            generation.logit_rule = self._grammars.compile("schema", json.dumps(question.schema), " ")
        return _Answer(generation, prefill, shared, rng)


def _user_turn(images: Sequence[ImageEmbeddings], question: Question) -> Turn:
    return Turn(
        "user", [*images, question.text + format_instructions(DescribeOptions(schema=question.schema))]
    )


def _random_square(page: Image, rng: Random) -> Image:
    """Half of them are the page's top, where its heading is."""
    side, place = min(page.size), max(rng.uniform(-1, 1), 0)
    left, top = (round((edge - side) * place) for edge in page.size)
    return page.crop((left, top, left + side, top + side))
