"""What a pass costs on decoders of real size, and the speed-ups that the small policy's passes would give."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from foretell import Controller
from foretell.api.modalities import VLM
from foretell.decoding.draft import Draft
from foretell.decoding.generation import Generation
from foretell.decoding.loop import verify
from foretell.decoding.sizing import PassCost
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint, InMemoryCheckpoint
from foretell.models.llama import Llama
from foretell.vla.policy import BINS

_BLOCKS = (1, 2, 4, 8, 16, 24, 32)
_TOKENS, _CONTEXT, _ROUNDS = 32, 288, 5
_WIDTH, _INNER, _LAYERS, _BUILT = 4096, 11008, 32, 4


@contextmanager
def blocks(controller: Controller) -> Iterator[list[int]]:
    """The size of each pass that the policy makes meanwhile. It must have one robot."""
    loop, sizes = controller._runner.loop, list[int]()
    step = loop.step

    def noted(requests):
        sizes.extend(g.max_tokens - len(g.output) for g in requests if isinstance(g, Generation))
        step(requests)

    loop.step = noted
    yield sizes
    del loop.step


def project(passes: Mapping[str, list[int]], threads: int) -> None:
    backend = select_backend("cpu", "int8", threads)
    backend.claim_threads()
    decoders = {
        "SmolVLM-500M's decoder": (Checkpoint(VLM.default_model), 1),
        "Llama-2-7B's shape": (_part_of_7b(), _LAYERS / _BUILT),
    }
    for name, (checkpoint, scale) in decoders.items():
        cost = _cost(Llama(checkpoint, backend, _CONTEXT + _TOKENS), scale)
        print(f"{name}, ms a pass: " + ", ".join(f"{n}: {1000 * cost.at(n):.0f}" for n in _BLOCKS))
        for mode, sizes in passes.items():
            chunks = sizes.count(_TOKENS)
            print(f"  projected, {mode}: {chunks * _TOKENS * cost.at(1) / sum(map(cost.at, sizes)):.1f}x")


@torch.inference_mode()
def _cost(decoder: Llama, scale: float) -> PassCost:
    """Without the output head, which is 256 rows in a policy."""
    state = decoder.reserve(_CONTEXT + _TOKENS)
    decoder.pool.tensor.zero_()
    state.cache.length = _CONTEXT
    seconds = np.zeros((_ROUNDS, len(_BLOCKS)))
    for turn, index in np.ndindex(seconds.shape):
        began = time.perf_counter()
        verify(decoder, [(state, [0] * _BLOCKS[index], Draft())])
        seconds[turn, index] = time.perf_counter() - began
    return PassCost(_BLOCKS, (scale * np.median(seconds, 0)).tolist())


def _part_of_7b() -> InMemoryCheckpoint:
    """A few layers of OpenVLA's decoder, with random weights. They are far larger than any cache."""
    matrix, ones = torch.randn(_INNER, _WIDTH) / 64, torch.ones(_WIDTH)
    parts = {f"self_attn.{x}_proj": matrix[:_WIDTH] for x in "qkvo"}
    parts |= {"mlp.gate_proj": matrix, "mlp.up_proj": matrix, "mlp.down_proj": matrix.view(_WIDTH, _INNER)}
    parts |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    tensors = {f"model.layers.{n}.{part}.weight": rows for n in range(_BUILT) for part, rows in parts.items()}
    tensors |= {"model.embed_tokens.weight": matrix[:BINS], "model.norm.weight": ones}
    config = {
        "model_type": "llama",
        "hidden_size": _WIDTH,
        "num_attention_heads": 32,
        "num_hidden_layers": _BUILT,
    }
    return InMemoryCheckpoint(
        "7B",
        config | {"max_position_embeddings": 2048, "tie_word_embeddings": True},
        tensors,
        tensors.__getitem__,
    )
