"""The target's own answers about each picture, with its features and logits, cached as training data."""

import logging
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from foretell.api.errors import InputError
from foretell.decoding.draft import Draft
from foretell.decoding.drafters.recycling import top_tokens
from foretell.decoding.engine import complete
from foretell.decoding.generation import Generation
from foretell.media.picture import load_picture
from foretell.training.cache import Example, FeatureCache, pack
from foretell.training.vlm.questions import draw_questions
from foretell.vlm.family import ImageEmbeddings, Turn
from foretell.vlm.model import VisionLanguageModel, reusable_rows

logger = logging.getLogger(__name__)

KV_ROWS = 32_768
LIKELIEST = 24
"""The logits that are kept at each position."""

_STREAMS = 42
_TILED, _SEVERAL = 0.025, 0.06  # the shares of pictures that are cut up, and shown after earlier ones
_LENGTHS = (112, 112, 112, 144, 144, 288)
_TEMPERATURES = (0.0, 0.0, 0.5, 0.7)  # greedy answers about one picture repeat each other
_REPORT_SECONDS = 30.0


@dataclass
class _Sampler:
    """A logit rule that notes the likeliest tokens, and makes its own draw from them the greedy one."""

    generator: random.Random
    temperature: float
    tokens: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)

    def __call__(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        (values,), (tokens,) = top_tokens(logits, LIKELIEST)
        self.tokens.append(tokens)
        self.logits.append(values - values[0])
        if self.temperature:
            weights = (self.logits[-1] / self.temperature).exp().tolist()
            logits[0, self.generator.choices(tokens.tolist(), weights)[0]] = values[0] + 1


@dataclass
class _Answer:
    generation: Generation
    sampler: _Sampler
    shared: int
    """Rows that are those of the picture's first answer."""
    features: Tensor
    """Of the prompt's other rows."""
    attention: Tensor

    def example(self) -> Example:
        features = torch.cat([self.features, torch.stack(self.generation.features)]).float()
        # A scale for each column, since a few are far larger than the rest.
        columns, scales = pack(rms_norm(features, features.shape[-1:]).flatten(1).T)
        return {
            "tokens": torch.tensor(self.generation.tokens, dtype=torch.int32),
            "shared": torch.tensor(self.shared),
            "features": columns.T,
            "scales": scales.T,
            "attention": self.attention,
            "likeliest": torch.stack(self.sampler.tokens).int(),
            "logits": torch.stack(self.sampler.logits).half(),
        }


@torch.inference_mode()
def label(model: VisionLanguageModel, sources: Sequence[Path], cache: FeatureCache) -> list[list[Example]]:
    """The answers about each picture that can be read."""
    paths = {cache.path(source): source for source in sources}
    waiting, reported = _begin(model, paths), time.monotonic()
    begun: dict[Path, list[_Answer]] = {}
    running: list[Generation] = []
    while True:
        while len(running) < _STREAMS and (picture := next(waiting, None)):
            begun[picture[0]] = picture[1]
            running += [answer.generation for answer in picture[1]]
        if not running:
            return [cache.read_all(path) for path in paths if path.exists()]
        model.loop.step(running)
        for generation in running:
            if generation.finished:
                model.decoder.pool.release(generation.state.cache)
        running = [generation for generation in running if not generation.finished]
        for path, answers in list(begun.items()):
            if all(answer.generation.finished for answer in answers):
                cache.write_all(path, [answer.example() for answer in begun.pop(path)])
        if time.monotonic() - reported > _REPORT_SECONDS:
            logger.info("Asked about %d of %d pictures", sum(path.exists() for path in paths), len(paths))
            reported = time.monotonic()


def _begin(model: VisionLanguageModel, paths: dict[Path, Path]) -> Iterator[tuple[Path, list[_Answer]]]:
    earlier: deque[ImageEmbeddings] = deque(maxlen=2)
    for path, source in paths.items():
        if path.exists():
            continue
        try:
            picture = load_picture(source)
        except InputError as error:
            logger.warning("Skipping a file: %s", error)
            continue
        generator = random.Random(path.name)
        luck = generator.random()
        tiles = model.family.tile_image(picture, 5 if luck < _TILED else 1)
        embeddings = [complete(model.family.encode(tile)) for tile in tiles.tiles]
        sight = ImageEmbeddings(path.name.encode(), embeddings, tiles.columns)
        sights = [*list(earlier)[generator.randrange(2) :], sight] if luck > 1 - _SEVERAL else [sight]
        earlier.append(ImageEmbeddings(sight.key, embeddings[-1:], 0))
        yield path, _ask(model, sights, generator)


def _ask(
    model: VisionLanguageModel, sights: Sequence[ImageEmbeddings], generator: random.Random
) -> list[_Answer]:
    questions = draw_questions(generator, len(sights))
    prompts = [model.tokenize([Turn("user", [*sights, question])]) for question in questions]
    answers: list[_Answer] = []
    for prompt in prompts:
        length, shared = generator.choice(_LENGTHS), 0
        state = model.decoder.reserve(len(prompt.tokens) + length)
        if answers:
            shared = reusable_rows(prompt, prompts[0].keys)
            model.decoder.pool.copy(answers[0].generation.state.cache, state.cache, shared)
        reading = complete(model.prefill(state, prompt))
        sampler = _Sampler(random.Random(generator.random()), generator.choice(_TEMPERATURES))
        ends = model.decoder.config.end_tokens
        generation = Generation(
            state=state, prompt=prompt.tokens, max_tokens=length, end_tokens=ends, logit_rule=sampler
        )
        answers.append(_Answer(generation, sampler, shared, *reading))
    return answers
