"""The C conformer against the torch one. Both use the same int8 layers, so only rounding parts them."""

import pytest
import torch

from foretell.api.errors import ModelError
from foretell.asr.parakeet.model import Parakeet
from foretell.decoding.jobs import Meter, complete
from foretell.kernels import Norm
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library
from foretell.kernels.torch.conformer import ConformerBlock, Filter, RelativePositions, Subsampling
from foretell.models.checkpoint import Checkpoint
from tests.speech import samples
from tests.tiny_parakeet import write_tiny_parakeet

MAX_FRAMES = 200


@pytest.fixture(params=["native", "haswell"])
def native(request):
    torch.manual_seed(0)
    return NativeBackend(load_library(request.param), 3)


def layer(backend, inputs, outputs):
    return backend.linear(torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) / 4)


def random_block(backend, heads, head_dim, mlp_size=80):
    size, positions = heads * head_dim, (heads, 2 * MAX_FRAMES - 1)
    feed_forward = (size, mlp_size), (mlp_size, size)
    shapes = (*feed_forward, (size, 3 * size), (size, size), (size, 2 * size), (size, size), *feed_forward)
    return ConformerBlock(
        *(layer(backend, *shape) for shape in shapes),
        RelativePositions(torch.randn(*positions, head_dim) * 2, torch.randn(positions) * 8),
        Filter(torch.randn(size, 1, 9) / 2, torch.randn(size)),
        Norm(torch.rand(size) + 0.5, torch.randn(size) / 4, 1e-5),
    )


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 64), (2, 128)])
def test_a_block_matches_torch_whatever_its_batch(native, heads, head_dim):
    block, lengths = random_block(native, heads, head_dim), [1, 5, 63, 64, 65, 129, 199, MAX_FRAMES]
    fused, x = native.conformer_block(block), torch.randn(sum(lengths), heads * head_dim)
    assert error(fused(x, lengths), block(x, lengths)) < 0.06
    assert torch.equal(fused(x, lengths), torch.cat([fused(one, [len(one)]) for one in x.split(lengths)]))


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_subsampling_matches_torch(native, stages):
    filters = [Filter(torch.randn(48, 1, 3, 3) / 3, torch.randn(48) / 4) for _ in range(stages)]
    model = Subsampling(filters, [layer(native, 48, 48) for _ in filters[1:]])
    for frames, mels in (1, 80), (2, 128), (15, 7), (16, 80), (17, 128), (801, 80):
        features = torch.randn(frames, mels)
        assert error(native.subsampling(model)(features), model(features)) < 0.01


def test_input_that_c_would_misread_is_refused(native):
    fused = native.conformer_block(random_block(native, 1, 64))
    for x, lengths in (torch.zeros(4, 64), [3]), (torch.zeros(4, 64), [5, -1]), (torch.zeros(201, 64), [201]):
        with pytest.raises(ValueError, match=r"expected|frames"):
            fused(x, lengths)
    with pytest.raises(ModelError, match="FORETELL_KERNELS=torch"):
        native.conformer_block(random_block(native, 2, 32))


@pytest.mark.parametrize("head", ["TDT", "CTC"])
def test_parakeet_writes_the_same_tokens_on_the_triton_back_end(
    triton_backend, torch_backend, tmp_path, head
):
    write_tiny_parakeet(tmp_path, head)
    models = [Parakeet(Checkpoint(str(tmp_path)), backend) for backend in (triton_backend, torch_backend)]
    actual, expected = (complete(m.greedy(complete(m.encode(samples(0.3, 2))), Meter())) for m in models)
    assert actual.tokens == expected.tokens != ()
