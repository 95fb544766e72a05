import pytest
import torch

from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.build import load_library
from foretell.kernels.torch.transducer import NO_TOKEN, TransducerNetworks
from tests.kernels.test_conformer import layer


@pytest.mark.parametrize("architecture", ["native", "haswell"])
def test_a_step_matches_torch_whatever_its_batch(architecture):
    torch.manual_seed(0)
    backend = NativeBackend(load_library(architecture), 2)
    lstm = [(layer(backend, 48, 192), layer(backend, 48, 192)) for _ in range(2)]
    networks = TransducerNetworks(torch.randn(37, 48), lstm, layer(backend, 48, 48), layer(backend, 48, 42))
    step, tokens = backend.transducer_step(networks), [36, NO_TOKEN, 0, 5]
    states, frames, bias = torch.randn(4, 5 * 48), torch.randn(4, 48), torch.zeros(4, 42)
    bias[2, 30:37] = -torch.inf
    new_states, logprobs = step(tokens, states, frames, bias)
    torch.testing.assert_close(
        (new_states, logprobs), networks(tokens, states, frames, bias), atol=0.02, rtol=0
    )
    assert torch.equal(new_states[1], states[1])
    for row, token in enumerate(tokens):
        assert torch.equal(step([token], states[[row]], frames[[row]], bias[[row]])[1][0], logprobs[row])
    with pytest.raises(ValueError, match="37 tokens"):
        step([37], states[:1], frames[:1], None)
