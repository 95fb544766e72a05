"""What int8 does to the answers, which part of the model is the cause, and what 4-bit weights would do."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks import intervals
from benchmarks.vlm.corpus import PROMPTS, Photo, read_photos, spread
from foretell.api.modalities import VLM
from foretell.decoding.draft import Draft
from foretell.decoding.generation import Generation
from foretell.decoding.jobs import complete
from foretell.decoding.loop import verify
from foretell.kernels import select_backend
from foretell.kernels.native import rounding
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library
from foretell.media.picture import load_picture
from foretell.models import weight_cache
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama
from foretell.vlm.calibration import CONVERSATION
from foretell.vlm.family import ImageEmbeddings, Prompt, Turn
from foretell.vlm.merging import TileInput
from foretell.vlm.model import VisionLanguageModel

_TOP_TOKENS = 64  # over which the KL divergence is summed
_FOUR_BIT_STEPS = (-45, -30, -15, 0)  # So few levels pay for clipping a block's largest weights.


class Answer(NamedTuple):
    """A greedy answer, and the model's distribution at each of its tokens."""

    prompt: Prompt
    tokens: list[int]
    logprobs: Tensor  # [tokens, _TOP_TOKENS]
    top_tokens: Tensor


def encode(model: VisionLanguageModel, photos: Sequence[Photo]) -> list[Prompt]:
    prompts = []
    for photo in photos:
        tile = model.family.tile_image(load_picture(photo.path), 1).tiles[0]
        image = ImageEmbeddings([b""], complete(model.family.encode_batch([TileInput(tile)])), 0)
        prompts.append(model.tokenize([Turn("user", [image, PROMPTS["description"]])]))
    return prompts


def generate(model: VisionLanguageModel, prompts: Sequence[Prompt], max_tokens: int) -> list[Answer]:
    """All in one batch."""
    decoder, tops = model.decoder, [list[tuple[Tensor, Tensor]]() for _ in prompts]
    generations = [
        Generation(
            state=decoder.reserve(len(prompt.tokens) + max_tokens),
            prompt=prompt.tokens,
            max_tokens=max_tokens,
            end_tokens=decoder.config.end_tokens,
            logit_rule=lambda logits, *_, top=top: top.append(logits.log_softmax(1).topk(_TOP_TOKENS)),
        )
        for prompt, top in zip(prompts, tops, strict=True)
    ]
    for generation, prompt in zip(generations, prompts, strict=True):
        generation.state.embeddings.update(prompt.embeddings)
    model.loop.run(*generations)
    for generation in generations:
        decoder.release(generation.state)
    return [
        Answer(prompt, generation.output, *map(torch.cat, zip(*top, strict=True)))
        for prompt, generation, top in zip(prompts, generations, tops, strict=True)
    ]


def compare(name: str, decoder: Llama, prompts: Sequence[Prompt], exact: Sequence[Answer]) -> None:
    """Teacher forcing: the decoder reads each of its `prompts`, and then the exact answer."""
    agreed, divergences = [], []
    for prompt, answer in zip(prompts, exact, strict=False):
        tokens = prompt.tokens + answer.tokens[:-1]
        state = decoder.reserve(len(tokens))
        state.embeddings.update(prompt.embeddings)
        logits = decoder.logits(verify(decoder, [(state, tokens, Draft())])[2].hidden[-len(answer.tokens) :])
        decoder.release(state)
        # With the term q - p, no token adds less than zero, so leaving out the unlikely ones does no harm.
        log_ratio = answer.logprobs - logits.log_softmax(1).gather(1, answer.top_tokens)
        divergence = (answer.logprobs.exp() * (log_ratio + torch.expm1(-log_ratio))).sum()
        agreed.append((int((logits.argmax(1) == torch.tensor(answer.tokens)).sum()), len(logits)))
        divergences.append((float(divergence), len(logits)))
    share, kl = intervals.ratio(agreed, 100), intervals.ratio(divergences, 1000)
    print(f"  {name:34}{share}% of {sum(count for _, count in agreed):4} positions, KL {kl}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vlm.precision", description=__doc__)
    parser.add_argument("--model", default=VLM.default_model)
    parser.add_argument("--data", type=Path, default=os.environ.get("FORETELL_DATA"), help="or FORETELL_DATA")
    parser.add_argument("--pictures", type=int, help="this many of images-eval instead of all")
    parser.add_argument("--few", type=int, default=16, help="pictures for the variants")
    parser.add_argument("--tokens", type=int, default=96, help="the most in an answer")
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("name the folder that holds images-eval with --data or FORETELL_DATA")
    photos = spread(read_photos(arguments.data / "images-eval"), arguments.pictures)
    checkpoint, few, rows = Checkpoint(arguments.model), arguments.few, len(photos) * (128 + arguments.tokens)

    fp32 = VisionLanguageModel(checkpoint, select_backend("cpu", "fp32"), rows)
    exact = generate(fp32, encode(fp32, photos), arguments.tokens)
    backend = select_backend("cpu", "int8")
    backend.claim_threads()
    int8 = VisionLanguageModel(checkpoint, backend, rows)
    prompts, exact_prompts = encode(int8, photos), [answer.prompt for answer in exact[:few]]
    recalls = [
        [
            photo.recall(int8.tokenizer.decode(each.tokens))
            for photo, each in zip(photos, answers, strict=True)
        ]
        for answers in (generate(int8, prompts, arguments.tokens), exact)
    ]
    print(f"{checkpoint.name}, {backend.name}, {len(photos)} photographs")
    print(f"Recall: int8 {intervals.ratio(recalls[0], 100)}%, fp32 {intervals.ratio(recalls[1], 100)}%")
    print(f"  difference: {intervals.difference(*recalls)} points")
    print("The same top token as fp32, and the KL divergence from it in thousandths of a nat:")
    compare("int8", int8.decoder, prompts, exact)
    print(f"On {few} of them:")
    compare("int8", int8.decoder, prompts[:few], exact)
    compare("with the tower in fp32", int8.decoder, exact_prompts, exact)
    avx2 = VisionLanguageModel(checkpoint, NativeBackend(load_library("avx2"), backend.threads), rows)
    compare("on AVX2", avx2.decoder, encode(avx2, photos[:few]), exact)

    with mock.patch.dict(weight_cache._caches, {checkpoint: None}):  # these layers are of no use later
        compare("with the decoder scaled by rows", Llama(checkpoint, backend, rows), prompts[:few], exact)
        with mock.patch.multiple(rounding, _LEVELS=7, _SCALE_STEPS=_FOUR_BIT_STEPS):
            four_bit = Llama(checkpoint, backend, rows, calibration=int8.tokenize(CONVERSATION).tokens)
        compare("with its weights in 4 bits", four_bit, prompts[:few], exact)


if __name__ == "__main__":
    main()
