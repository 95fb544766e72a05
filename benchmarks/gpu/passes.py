"""A whole verify pass's time by its number of nodes: on the host's clock, from tokens in to tokens out."""

import timeit
from statistics import median
from typing import Any

import torch

from benchmarks.gpu.checkpoints import SMOLVLM, TINY_DECODER, llama_shapes, random_tensor
from benchmarks.kernels.cases import SEVEN_B
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.loop import verify
from foretell.kernels import Accepted, Sampling, select_backend
from foretell.models.checkpoint import InMemoryCheckpoint
from foretell.models.llama import Llama, LlamaState

TREE_NODES, TREE_COST = 32, 1.2

DECODERS: dict[str, dict[str, Any]] = {
    "SmolVLM-500M": SMOLVLM,
    "a 7B model": SMOLVLM
    | {"num_hidden_layers": SEVEN_B.layers, "hidden_size": SEVEN_B.heads * SEVEN_B.head_dim}
    | {
        "num_attention_heads": SEVEN_B.heads,
        "num_key_value_heads": SEVEN_B.kv_heads,
        "head_dim": SEVEN_B.head_dim,
    }
    | {"intermediate_size": SEVEN_B.intermediate_size, "vocab_size": SEVEN_B.vocab_size},
}


def _seconds(model: Llama, state: LlamaState, nodes: int, runs: int) -> float:
    """A binary tree, with the root counted among its nodes."""
    backend, draft = model.backend, Draft()
    for node in range(nodes - 1):
        draft.add(node, node // 2 + ROOT, 1.0)

    def run() -> None:
        batch, tokens, output = verify(model, [(state, [0], draft)])
        picks, logprobs = backend.pick_tokens(model.logits(output.hidden), batch, [Sampling()])
        paths = backend.accept_exact(tokens, picks, batch)
        if batch.has_branches:
            backend.compact(model.pool.tensor, batch, paths)
        Accepted(paths, picks, logprobs).read()

    return median(timeit.repeat(run, number=1, repeat=runs))


@torch.inference_mode()
def time_passes(name: str, tiny: bool) -> None:
    config = DECODERS[name] | (TINY_DECODER | {"num_hidden_layers": 1, "vocab_size": 99} if tiny else {})
    sizes, prefix, runs = ((1, TREE_NODES), 8, 1) if tiny else ((1, 2, 4, 8, 16, TREE_NODES, 64), 1024, 25)
    backend, shapes = select_backend("cuda"), llama_shapes(config)
    checkpoint = InMemoryCheckpoint(
        name, config, shapes, lambda key: backend.place(random_tensor(key, shapes[key], backend.device))
    )
    model = Llama(checkpoint, backend, prefix + sizes[-1])
    print(f"{'nodes':>6}{'graphs':>8}{'ms':>9}{'passes':>8}   after {prefix} rows")
    for backend.uses_graphs in (False, True):
        model.prepare()
        state = model.reserve(prefix + sizes[-1])
        model.pool.tensor.zero_()
        state.cache.length, costs = prefix, dict[int, float]()
        for nodes in sizes:
            costs[nodes] = cost = _seconds(model, state, nodes, runs)
            print(
                f"{nodes:6}{'on' if backend.uses_graphs else 'off':>8}{cost * 1e3:9.2f}{cost / costs[1]:8.2f}"
            )
        model.release(state)
        met = "met" if costs[TREE_NODES] <= TREE_COST * costs[1] else "MISSED"
        verdict = "not judged without a GPU" if tiny else met
        print(f"Target of {TREE_COST} single-token passes for {TREE_NODES} nodes: {verdict}")
