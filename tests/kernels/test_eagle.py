"""The C step of an EAGLE drafter against the torch one. Both use the same int8 layers."""

import pytest
import torch

from foretell.kernels import Norm
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library
from foretell.kernels.torch.eagle import EagleLayer, EagleTree

TAPS, SIZE, WIDTH, HEADS, PREFIX = 3, 48, 128, 3, 21


def random_layer(backend):
    torch.manual_seed(0)
    norm = Norm(torch.ones(WIDTH), None, 1e-6)

    def linear(inputs, outputs, *rest, gain=1):
        return backend.linear(gain * torch.randn(outputs, inputs) / inputs**0.5, None, *rest)

    return EagleLayer(
        *(linear((TAPS + 1) * SIZE, WIDTH), linear(WIDTH + SIZE, WIDTH)),
        *(linear(WIDTH, 3 * HEADS * 64, norm), linear(HEADS * 64, WIDTH)),
        [(linear(WIDTH, 160, norm, "swiglu"), linear(80, WIDTH)) for _ in range(2)],
        linear(WIDTH, 301, norm, gain=2),
        *torch.randn(2, TAPS, SIZE),
        torch.polar(torch.ones(()), torch.rand(40, 32) * 6),
        torch.randperm(1000)[:301],
        backend.tree_attention,
    )


def chain(length=3):
    cache = torch.randn(2, HEADS, PREFIX + 8, 64).half()
    return EagleTree(cache, PREFIX, [*range(-1, length - 1)], [*range(9, 9 + length)], torch.zeros(8, WIDTH))


def grow(step):
    """A chain of three, then three children of its last node, and then two grandchildren."""
    torch.manual_seed(1)
    tree = chain()
    guesses = [step(tree, torch.randn(3, TAPS, SIZE), torch.randn(3, SIZE), [0.01])]
    for parents, floors in (([2, 2, 2], [0.01, 0.05, 0.02]), ([5, 3], [0.03, 0.01])):
        tree.parents.extend(parents)
        tree.positions.extend([tree.positions[parent] + 1 for parent in parents])
        guesses.append(step(tree, None, torch.randn(len(parents), SIZE), floors))
    return tree, [{(output, token): prob for output, token, prob in each} for each in guesses]


@pytest.mark.parametrize("architecture", ["native", "haswell"])
def test_a_growing_tree_has_torch_s_states_and_guesses(architecture):
    backend = NativeBackend(load_library(architecture), 2)
    layer = random_layer(backend)
    (expected_tree, expected), (tree, actual) = grow(layer), grow(backend.eagle_step(layer))
    assert (tree.hidden - expected_tree.hidden).norm() < 0.02 * expected_tree.hidden.norm()
    torch.testing.assert_close(tree.cache, expected_tree.cache, atol=0.1, rtol=0)
    for ours, theirs in zip(actual, expected, strict=True):
        both = ours.keys() & theirs.keys()  # Rounding may put a token on either side of its floor.
        assert len(both) > 0.8 * len(ours.keys() | theirs.keys())
        assert [ours[key] for key in both] == pytest.approx([theirs[key] for key in both], rel=0.15)


@pytest.mark.parametrize(
    "change",
    [{"prefix_len": PREFIX + 6}, {"parents": [-1, 0, 2]}, {"positions": [38, 39, 40]}, {"positions": [0]}],
)
def test_a_tree_that_would_overrun_an_array_is_refused(change):
    backend = NativeBackend(load_library(), 1)
    step = backend.eagle_step(random_layer(backend))
    with pytest.raises(ValueError, match="do not fit"):
        step(chain()._replace(**change), torch.randn(3, TAPS, SIZE), torch.randn(3, SIZE), [0.01])
