"""The C decoder against the torch one. Both use the same int8 layers, so only rounding parts them."""

import pytest
import torch

from foretell.kernels import Norm, TreeBatch
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library
from foretell.kernels.torch.decoder import DecoderLayer, DecoderShape, DecoderStack
from tests.kernels.cases import CPU

SIZE, MLP_SIZE, LAYERS, ROWS = 96, 200, 3, 120
BATCH = TreeBatch([[-1, 0, 0, 2, 1, 3, 3, 0, 7], [-1], [-1, 0, 1]], [0, 50, 80], [37, 0, 20], CPU)


def random_layers(backend, shape, qk_norm):
    torch.manual_seed(0)
    (heads, kv_heads, head_dim, _), norm = shape, Norm(torch.ones(SIZE), None, 1e-6)

    def linear(inputs, outputs, *rest):
        return backend.linear(torch.randn(outputs, inputs) / inputs**0.5, None, *rest)

    return [
        DecoderLayer(
            shape,
            *(linear(SIZE, (heads + 2 * kv_heads) * head_dim, norm), linear(heads * head_dim, SIZE)),
            *(linear(SIZE, 2 * MLP_SIZE, norm, "swiglu"), linear(MLP_SIZE, SIZE)),
            torch.rand(heads + kv_heads, head_dim) + 0.5 if qk_norm else None,
        )
        for _ in range(LAYERS)
    ]


def random_inputs(shape):
    heads, kv_heads, head_dim, _ = shape
    angles = torch.rand(BATCH.num_nodes, heads + 2 * kv_heads, head_dim // 2) * 6
    angles[:, heads + kv_heads :] = 0  # values are not rotated
    caches = torch.randn(LAYERS, 2, kv_heads, ROWS, head_dim).half()
    return torch.randn(BATCH.num_nodes, SIZE), torch.polar(torch.ones(()), angles.flatten(1)), caches


@pytest.mark.parametrize("architecture", ["native", "haswell"])
@pytest.mark.parametrize(
    ("shape", "qk_norm"), [(DecoderShape(15, 5, 64, 1e-6), False), (DecoderShape(2, 1, 128, 0.1), True)]
)
def test_the_c_decoder_matches_torch_and_has_the_same_bits_on_any_threads(architecture, shape, qk_norm):
    backend = NativeBackend(load_library(architecture), 1)
    layers = random_layers(backend, shape, qk_norm)
    x, freqs_cis, caches = random_inputs(shape)

    def run(decoder):
        return *decoder(x, freqs_cis, written := caches.clone(), BATCH, [0, 2]), written.float()

    expected, actual = run(DecoderStack(layers, backend.tree_attention)), run(backend.decoder(layers))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() < 0.01 * theirs.norm()
    for threads in (2, 4, 7):  # which split the heads that are left over in different ways
        threaded = NativeBackend(load_library(architecture), threads).decoder(layers)
        torch.testing.assert_close(run(threaded), actual, atol=0, rtol=0)


def test_what_would_overrun_an_array_is_refused():
    backend, shape = NativeBackend(load_library(), 1), DecoderShape(2, 1, 64, 1e-6)
    decoder = backend.decoder(random_layers(backend, shape, False))
    x, freqs_cis, caches = random_inputs(shape)
    assert decoder(x, freqs_cis, caches, BATCH, [])[1] is None
    for arguments in (
        (x[1:], freqs_cis, caches, BATCH, []),
        (x, freqs_cis[1:], caches, BATCH, []),
        (x, freqs_cis, caches[1:], BATCH, []),
        (x, freqs_cis, caches[:, :, :, :100].contiguous(), BATCH, []),
        (x, freqs_cis, caches, BATCH, [LAYERS]),
    ):
        with pytest.raises(ValueError, match=r"expected|cache"):
            decoder(*arguments)
