import itertools

import pytest
import torch

from foretell.kernels import Backend, Norm, Rounding
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library
from foretell.kernels.native.rounding import quantize_blocks
from foretell.kernels.torch.linear import hadamard_transform

CPU = torch.device("cpu")
EXACT = Backend(CPU, "fp32", 1)


@pytest.fixture(params=["native", "haswell", "fbgemm", "weight-only"])
def backend(request, monkeypatch):
    if request.param in ("native", "haswell"):
        return NativeBackend(load_library(request.param), threads=3)
    monkeypatch.setattr("foretell.kernels.torch.linear.int8_engine", lambda: request.param)
    return Backend(CPU, "int8", 1)


def layer(inputs, outputs, norm):
    torch.manual_seed(inputs + outputs)
    norms = {
        None: None,
        "layer": Norm(torch.rand(inputs) + 0.5, torch.randn(inputs), 1e-5),
        "rms": Norm(torch.rand(inputs) + 0.5, None, 1e-5),
    }
    return torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs), norms[norm]


def error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("norm", [None, "layer", "rms"])
def test_int8_is_close_to_fp32(backend, norm, activation):
    for rows, (inputs, outputs) in itertools.product([1, 7, 107], [(100, 202), (512, 128)]):
        weight, bias, normalise = layer(inputs, outputs, norm)
        x = torch.randn(rows, inputs + 3)[:, :inputs] + 1
        expected = EXACT.linear(weight, bias, normalise, activation)(x)
        residual = torch.randn_like(expected)
        actual = backend.linear(weight, bias, normalise, activation)(x, residual)
        assert error(actual - residual, expected) < (0.06 if activation == "swiglu" else 0.03)


def test_the_rotation_absorbs_an_outlier_column(backend):
    weight, _, _ = layer(512, 128, None)
    weight[:, 5] = 0
    x = torch.randn(4, 512)
    x[:, 5] = 60  # alone, it would leave the other columns one or two levels
    assert error(backend.linear(weight)(x), x @ weight.T) < 0.06


def test_the_largest_products_do_not_saturate(backend):
    """After the rotation every weight and activation has the largest size, in each pattern of signs."""
    signs = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]).repeat(1, 64)
    x = signs @ hadamard_transform(torch.eye(128)).T
    torch.testing.assert_close(backend.linear(x)(x), x @ x.T, atol=0.01 * 128 * 64, rtol=0)


def test_activations_keep_eight_bits(backend):
    """The weights are exact, so rounding 255 levels is the only error. 127 levels would double it."""
    torch.manual_seed(0)
    weight, x = hadamard_transform(torch.eye(64)).T, torch.randn(200, 64)
    assert (backend.linear(weight)(x) - x @ weight.T).norm() < 0.008 * (x @ weight.T).norm()


def test_a_row_does_not_depend_on_its_neighbours(backend):
    linear = backend.linear(*layer(192, 330, None))
    x = torch.randn(61, 192) * torch.logspace(-3, 3, 61)[:, None]
    alone = torch.cat([linear(row[None]) for row in x])
    if isinstance(backend, NativeBackend):
        assert torch.equal(linear(x), alone)
    else:
        assert error(linear(x), alone) < 2e-3  # the rotation's last bit can move one rounding


@pytest.mark.parametrize("architecture", ["native", "haswell"])
@pytest.mark.parametrize("threads", [1, 3])
def test_16_bit_accumulation_and_slabs_change_no_bit(architecture, threads):
    """Rows alone take 32-bit sums. Together, products on either side of the 16-bit limit take acc16."""
    torch.manual_seed(0)
    unrotate = hadamard_transform(torch.eye(128)).T
    rotated = (
        torch.linspace(0.2, 0.6, 150)[:, None] * torch.randn(128).sign()
    )  # parallel, so sums are largest
    rotated[:, 0] = 1  # sets every row's scale
    weight = torch.cat([rotated[::3], -rotated[::3], torch.randn(40, 128)]) @ unrotate
    x = torch.cat([rotated, 2 * rotated[-30:].sign(), torch.randn(131, 128)]) @ unrotate
    linear = NativeBackend(load_library(architecture), threads).linear(weight)
    residual = torch.randn(len(x), len(weight))
    alone = [linear(row[None], added[None]) for row, added in zip(x, residual, strict=True)]
    assert torch.equal(linear(x, residual), torch.cat(alone))


def test_zeros_give_the_bias_and_minus_infinity_survives(backend):
    weight, bias, _ = layer(64, 70, None)
    bias[3] = -torch.inf
    torch.testing.assert_close(backend.linear(weight, bias)(torch.zeros(2, 64)), bias.expand(2, -1))


@pytest.mark.parametrize("architecture", ["native", "haswell"])
@pytest.mark.parametrize("form", ["gelu", "gelu_tanh"])
def test_the_fused_gelu_matches_torch_s(architecture, form):
    x = torch.linspace(-30, 30, 4096)
    linear = NativeBackend(load_library(architecture), 1).linear(torch.zeros(4096, 64), x, None, form)
    expected = EXACT.linear(torch.zeros(4096, 64), x, None, form)(torch.zeros(1, 64))
    torch.testing.assert_close(linear(torch.zeros(1, 64)), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("x", [torch.zeros(2, 63), torch.zeros(2, 64).half(), torch.zeros(64, 2).T])
def test_input_that_c_would_misread_is_refused(x):
    with pytest.raises(ValueError, match="fp32 rows"):
        NativeBackend(load_library(), 1).linear(torch.zeros(8, 64))(x)


@pytest.fixture(params=["native", "haswell"])
def native(request):
    return NativeBackend(load_library(request.param), threads=3)


BLOCKS = Rounding(block_scales=True)


@pytest.mark.parametrize(("norm", "activation"), [(None, None), ("rms", "swiglu"), ("layer", "gelu")])
def test_block_scales_are_closer_to_fp32_and_keep_rows_apart(native, norm, activation):
    weights = (*layer(500, 202, norm), activation)
    x = torch.randn(151, 500) * torch.logspace(0, 1, 500)
    residual = torch.randn_like(expected := EXACT.linear(*weights)(x))
    linear = native.linear(*weights, BLOCKS)
    actual = linear(x, residual)
    assert (actual - residual - expected).norm() < 0.8 * (native.linear(*weights)(x) - expected).norm()
    alone = [linear(row[None], added[None]) for row, added in zip(x, residual, strict=True)]
    assert torch.equal(actual, torch.cat(alone))
    for rows in (7, 13, 24):  # whose tiles take turns at the weights
        assert torch.equal(linear(x[:rows], residual[:rows]), actual[:rows])


def test_block_scales_take_the_largest_products_and_zeros(native):
    signs = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1], [0, 0]]).repeat(1, 64)
    x = signs @ hadamard_transform(torch.eye(128)).T
    torch.testing.assert_close(native.linear(x, rounding=BLOCKS)(x), x @ x.T, atol=0.01 * 128 * 64, rtol=0)


def test_weights_are_rounded_for_inputs_like_the_samples():
    weight, _, _ = layer(512, 64, None)
    samples, x = (torch.randn(80, 6) @ torch.randn(6, 512) + 0.3 * torch.randn(80, 512)).split(40)

    def loss(samples):
        integers, blocks, rows = quantize_blocks(weight, samples)
        rounded = integers.float() * blocks.repeat_interleave(64, 1) * rows[:, None]
        return (hadamard_transform(x) @ rounded.T - x @ weight.T).norm()

    assert loss(samples) < 0.5 * loss(None)


@pytest.mark.parametrize("outputs", [30, 1003])
def test_rescoring_makes_the_top_logits_those_of_fp32(native, outputs):
    weight, bias, norm = layer(100, outputs, "rms")
    weights, x = (4 * weight, bias, norm), torch.randn(150, 100)
    expected, plain = EXACT.linear(*weights)(x), native.linear(*weights)(x)
    actual = native.linear(*weights, rounding=Rounding(rescore=True))(x)
    below = expected.amax(1, keepdim=True) - expected
    assert (actual - expected)[below < 2.5].abs().max() < 0.006 < 0.06 < (plain - expected).abs().max()
    assert torch.equal(actual[below > 3.5], plain[below > 3.5])
