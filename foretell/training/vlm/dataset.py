"""The drafter's training data: the target's answers about each image, with its features and top logits."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from foretell.api.errors import InputError
from foretell.decoding.draft import Draft
from foretell.decoding.drafters.recycling import top_tokens
from foretell.decoding.engine import complete
from foretell.decoding.generation import Generation
from foretell.media.picture import load_picture
from foretell.models.weights import quantize_rows
from foretell.training.data import Tensors, cache_path, load_examples, progress, save_examples
from foretell.training.vlm.questions import sample_questions
from foretell.vlm.family import ImageEmbeddings, Turn
from foretell.vlm.model import PrefillOutput, VisionLanguageModel, reusable_rows

logger = logging.getLogger(__name__)

KV_ROWS = 32_768

_TOP_K = 24  # logits that are kept at each position
_BATCH_SIZE = 42  # answers that are decoded together
_TILED, _MULTI_IMAGE = 0.025, 0.06  # the shares of images that are tiled, and that follow earlier ones
_MAX_TOKENS = (112, 112, 112, 144, 144, 288)
_TEMPERATURES = (0.0, 0.0, 0.5, 0.7)  # greedy answers about one image repeat each other
_SHARPNESS = 2.0  # scales the logits: the distribution teaches more, but only its top token is accepted
_PRIOR = 3e-6  # the prior probability of token 0. It falls with the id, since common tokens have low ids.


class TrainingExample(NamedTuple):
    """One prompt and its answer. Row `t` pairs the features at position `t` with the token after it."""

    features: Tensor
    """[rows, tapped layers * width], each layer normalized."""
    tokens: Tensor
    tiles: dict[int, int]
    """The first row and the length of each image tile."""
    attention: Tensor
    top_tokens: Tensor
    """[answer length, k]: the target's likeliest tokens at each of the last rows."""
    top_probs: Tensor

    @property
    def answer_length(self) -> int:
        return len(self.top_probs)


class Dataset:
    def __init__(self, images: Sequence[Sequence[Tensors]], image_token: int, device: torch.device) -> None:
        self._answers = [(answers[0], answer) for answers in images for answer in answers]
        self._image_token, self._device = image_token, device
        self.num_tokens = sum(len(answer["logits"]) for _, answer in self._answers)

    def __len__(self) -> int:
        return len(self._answers)

    def __getitem__(self, index: int) -> TrainingExample:
        first, answer = self._answers[index]
        prefix = first["features"][: int(answer["shared"])] * first["scales"]
        tiles, row, device = {}, 0, self._device
        for token, repeats in groupby(answer["tokens"].tolist()[: -len(answer["logits"])]):
            length = len(list(repeats))
            if token == self._image_token:
                tiles[row] = length
            row += length
        return TrainingExample(
            torch.cat([prefix, answer["features"] * answer["scales"]]).to(device),
            answer["tokens"][1:].long().to(device),
            tiles,
            answer["attention"].to(device),
            answer["likeliest"].long().to(device),
            (answer["logits"].float() * _SHARPNESS).softmax(-1).to(device),
        )

    def ranked_tokens(self, vocab_size: int) -> Tensor:
        """The whole vocabulary, ordered by the total probability that the target gave to each token."""
        mass = _PRIOR * self.num_tokens / (1 + torch.arange(vocab_size) / 1000)
        for _, answer in self._answers:
            mass.index_add_(0, answer["likeliest"].flatten(), answer["logits"].float().softmax(-1).flatten())
        return mass.argsort(descending=True, stable=True)

    def feature_statistics(self, count: int) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each feature, over about `count` answers. On the CPU."""
        examples = (self[index] for index in range(0, len(self), max(len(self) // count, 1)))
        rows = torch.cat([example.features[-example.answer_length - 1 :].cpu() for example in examples])
        return rows.mean(0), rows.std(0).clamp_min(1e-3)


class _Answer:
    """One answer that is being generated. As its own logit rule, it samples and records the top logits."""

    def __init__(self, generation: Generation, prefill: PrefillOutput, shared: int, rng: Random) -> None:
        """The first `shared` rows are those of the image's first answer, which alone stores them."""
        self.generation, self._prefill, self._shared = generation, prefill, shared
        self._rng, self._temperature = Random(rng.random()), rng.choice(_TEMPERATURES)
        self._tokens, self._logits = list[Tensor](), list[Tensor]()
        generation.logit_rule = self

    def __call__(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        (values,), (tokens,) = top_tokens(logits, _TOP_K)
        self._tokens.append(tokens)
        self._logits.append(values - values[0])
        if self._temperature:  # The loop decodes greedily, so the sampled token is made the argmax.
            weights = (self._logits[-1] / self._temperature).exp().tolist()
            logits[0, self._rng.choices(tokens.tolist(), weights)[0]] = values[0] + 1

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


@torch.inference_mode()
def generate_answers(model: VisionLanguageModel, sources: Sequence[Path], cache: Path) -> list[list[Tensors]]:
    """The answers about each readable image. Those that are not cached are decoded in a continuous batch."""
    paths = {cache_path(cache, source): source for source in sources}
    waiting = _prefill_images(model, {path: source for path, source in paths.items() if not path.exists()})
    unsaved: dict[Path, list[_Answer]] = {}
    running: list[Generation] = []
    while True:
        while len(running) < _BATCH_SIZE and (image := next(waiting, None)):
            unsaved[image[0]] = image[1]
            running += [answer.generation for answer in image[1]]
        if not running:
            return [load_examples(path) for path in paths if path.exists()]
        model.loop.step(running)
        for generation in running:
            if generation.finished:
                model.decoder.pool.release(generation.state.cache)
        running = [generation for generation in running if not generation.finished]
        for path, answers in list(unsaved.items()):
            if all(answer.generation.finished for answer in answers):
                save_examples(path, [answer.to_tensors() for answer in unsaved.pop(path)])


def _prefill_images(
    model: VisionLanguageModel, paths: dict[Path, Path]
) -> Iterator[tuple[Path, list[_Answer]]]:
    previous: deque[ImageEmbeddings] = deque(maxlen=2)
    for path, source in progress(paths.items(), f"Asked about %d of {len(paths)} new pictures"):
        try:
            picture = load_picture(source)
        except InputError as error:
            logger.warning("Skipping a file: %s", error)
            continue
        rng = Random(path.name)
        draw = rng.random()
        tiles = model.family.tile_image(picture, 5 if draw < _TILED else 1)
        embeddings = [complete(model.family.encode(tile)) for tile in tiles.tiles]
        image = ImageEmbeddings(path.name.encode(), embeddings, tiles.columns)
        images = [*list(previous)[rng.randrange(2) :], image] if draw > 1 - _MULTI_IMAGE else [image]
        previous.append(ImageEmbeddings(image.key, embeddings[-1:], 0))
        yield path, _prefill_questions(model, images, rng)


def _prefill_questions(
    model: VisionLanguageModel, images: Sequence[ImageEmbeddings], rng: Random
) -> list[_Answer]:
    prompts = [model.tokenize([Turn("user", [*images, text])]) for text in sample_questions(rng, len(images))]
    end_tokens, answers = model.decoder.config.end_tokens, list[_Answer]()
    for prompt in prompts:
        limit, shared = rng.choice(_MAX_TOKENS), 0
        state = model.decoder.reserve(len(prompt.tokens) + limit)
        if answers:
            shared = reusable_rows(prompt, prompts[0].keys)
            model.decoder.pool.copy(answers[0].generation.state.cache, state.cache, shared)
        prefill = complete(model.prefill(state, prompt))
        generation = Generation(state=state, prompt=prompt.tokens, max_tokens=limit, end_tokens=end_tokens)
        answers.append(_Answer(generation, prefill, shared, rng))
    return answers
