"""The C kernels against torch's, on the same int8 layers."""

import pytest
import torch

from foretell.kernels import Backend, Norm, Sampling, select_backend
from foretell.kernels.torch.recurrent_draft import CodebookHeads, RecurrentDrafter

HIDDEN_SIZE, TOKEN_RANGES, SAMPLING = 64, [range(9), range(9, 17), range(17, 40)], Sampling(2.0, top_k=6)


@pytest.fixture(scope="module", params=[1, 2])
def backend(request):
    backend = select_backend("cpu", "int8", request.param)
    if type(backend) is Backend:
        pytest.skip("there are no C kernels here")
    return backend


@pytest.fixture(scope="module")
def drafter(backend):
    generator, norm = torch.Generator().manual_seed(0), Norm(torch.ones(HIDDEN_SIZE), None, 1e-6)

    def layer(outputs, inputs=HIDDEN_SIZE, *rest):
        return backend.linear(torch.randn(outputs, inputs, generator=generator) / 8, None, *rest)

    codebooks = CodebookHeads(
        [layer(len(tokens), HIDDEN_SIZE, norm) for tokens in TOKEN_RANGES], TOKEN_RANGES, 40
    )
    layers = (
        layer(HIDDEN_SIZE, HIDDEN_SIZE, norm),
        layer(200, HIDDEN_SIZE, norm, "swiglu"),
        layer(HIDDEN_SIZE, 100),
    )
    return RecurrentDrafter(torch.randn(40, HIDDEN_SIZE, generator=generator), *layers, codebooks, 0)


def test_each_row_gets_its_slots_logits(backend, drafter):
    hidden, slots = torch.randn(7, HIDDEN_SIZE + 1)[:, :-1], [2, 0, 1, 2, 2, 0, 2]
    logits = backend.slot_logits(drafter.codebooks, hidden, slots)
    assert logits.equal(Backend.slot_logits(drafter.codebooks, hidden, slots))
    assert [row.isfinite().nonzero()[:, 0].tolist() for row in logits] == [
        [*TOKEN_RANGES[slot]] for slot in slots
    ]


def test_a_chain_is_that_of_the_torch_backend_and_ends_at_the_stop_token(backend, drafter):
    lengths = set()
    for seed in range(60):
        hidden = torch.randn(1, HIDDEN_SIZE, generator=torch.Generator().manual_seed(seed))
        arguments = (
            drafter,
            hidden,
            seed % 40,
            seed % 3,
            SAMPLING,
            [2**32 - 1 - 9 * seed - n for n in range(5)],
        )
        (tokens, q), (expected, expected_q) = (
            backend.draw_chain(*arguments),
            Backend.draw_chain(*arguments),
        )
        assert tokens == expected and 0 not in tokens[:-1]
        torch.testing.assert_close(q, expected_q)
        lengths.add(len(tokens))
    assert {0, 5} < lengths


def test_what_c_would_misread_is_refused(backend, drafter):
    hidden = torch.zeros(1, HIDDEN_SIZE)
    for bad in (
        (drafter, hidden, 40, 0),
        (drafter, hidden, 1, 3),
        (drafter, hidden.double(), 1, 0),
        (drafter._replace(down_proj=drafter.state_proj), hidden, 1, 0),
        (drafter._replace(embeddings=drafter.embeddings[:9]), hidden, 1, 0),
        (
            drafter._replace(codebooks=drafter.codebooks._replace(token_ranges=TOKEN_RANGES[::-1])),
            hidden,
            1,
            0,
        ),
    ):
        with pytest.raises(ValueError, match=r"expected|must|starts"):
            backend.draw_chain(*bad, SAMPLING, [1])
