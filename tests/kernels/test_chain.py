"""The C chain and heads against the torch path, on the same int8 layers."""

from dataclasses import replace

import pytest
import torch

from foretell.kernels import Backend, Norm, Sampling, select_backend
from foretell.kernels.chain import Recurrence, Slots

WIDTH, LEGAL, SAMPLING = 64, [range(9), range(9, 17), range(17, 40)], Sampling(2.0, top_k=6)


@pytest.fixture(scope="module", params=[1, 2])
def backend(request):
    backend = select_backend("cpu", "int8", request.param)
    if type(backend) is Backend:
        pytest.skip("there are no C kernels here")
    return backend


@pytest.fixture(scope="module")
def network(backend):
    generator, norm = torch.Generator().manual_seed(0), Norm(torch.ones(WIDTH), None, 1e-6)

    def layer(outputs, inputs=WIDTH, *rest):
        return backend.linear(torch.randn(outputs, inputs, generator=generator) / 8, None, *rest)

    slots = Slots([layer(len(legal), WIDTH, norm) for legal in LEGAL], LEGAL, 40)
    layers = layer(WIDTH, WIDTH, norm), layer(200, WIDTH, norm, "swiglu"), layer(WIDTH, 100)
    return Recurrence(torch.randn(40, WIDTH, generator=generator), *layers, slots, 0)


def test_each_row_gets_its_slots_logits(backend, network):
    hidden, which = torch.randn(7, WIDTH + 1)[:, :-1], [2, 0, 1, 2, 2, 0, 2]
    logits = backend.slot_logits(network.slots, hidden, which)
    assert logits.equal(Backend.slot_logits(backend, network.slots, hidden, which))
    assert [row.isfinite().nonzero()[:, 0].tolist() for row in logits] == [[*LEGAL[slot]] for slot in which]


def test_a_chain_is_that_of_the_torch_path_and_ends_at_the_stop_token(backend, network):
    lengths = set()
    for seed in range(60):
        hidden = torch.randn(1, WIDTH, generator=torch.Generator().manual_seed(seed))
        arguments = (
            network,
            hidden,
            seed % 40,
            seed % 3,
            SAMPLING,
            [2**32 - 1 - 9 * seed - n for n in range(5)],
        )
        (tokens, q), (expected, expected_q) = (
            backend.draw_chain(*arguments),
            Backend.draw_chain(backend, *arguments),
        )
        assert (tokens, q.equal(expected_q), 0 in tokens[:-1]) == (expected, True, False)
        lengths.add(len(tokens))
    assert {0, 5} < lengths


def test_what_c_would_misread_is_refused(backend, network):
    hidden = torch.zeros(1, WIDTH)
    for bad in (
        (network, hidden, 40, 0),
        (network, hidden, 1, 3),
        (network, hidden.double(), 1, 0),
        (replace(network, down=network.state), hidden, 1, 0),
        (replace(network, tokens=network.tokens[:9]), hidden, 1, 0),
        (replace(network, slots=replace(network.slots, legal=LEGAL[::-1])), hidden, 1, 0),
    ):
        with pytest.raises(ValueError, match=r"expected|must|starts"):
            backend.draw_chain(*bad, SAMPLING, [1])
