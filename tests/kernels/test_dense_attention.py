import pytest
import torch

from foretell.kernels import Backend
from foretell.kernels.native.backend import NativeBackend
from foretell.kernels.native.library import load_library


@pytest.fixture(params=["torch", "native", "haswell"])
def backend(request):
    if request.param == "torch":
        return Backend(torch.device("cpu"), "fp32", 1)
    return NativeBackend(load_library(request.param), threads=2)


def oracle(q, k, v):
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / q.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.double()).flatten(1).float()


@pytest.mark.parametrize(("length", "heads", "size"), [(1, 1, 64), (7, 2, 64), (65, 3, 128), (333, 2, 64)])
def test_it_matches_the_definition(backend, length, heads, size):
    torch.manual_seed(length)
    q, k, v = (torch.randn(length, 3, heads, size) * 1.5).unbind(1)
    torch.testing.assert_close(backend.dense_attention(q, k, v), oracle(q, k, v), atol=1e-2, rtol=0)


def test_a_key_bias_of_log_n_stands_for_n_copies(backend):
    torch.manual_seed(0)
    q, k, v = torch.randn(20, 3, 2, 64).unbind(1)
    copies = torch.randint(1, 40, (20,))
    expected = oracle(q, k.repeat_interleave(copies, 0), v.repeat_interleave(copies, 0))
    torch.testing.assert_close(backend.dense_attention(q, k, v, copies.log()), expected, atol=5e-3, rtol=0)


def test_the_largest_sums_do_not_overflow(backend):
    same = torch.full((1500, 1, 64), 3.0)
    torch.testing.assert_close(backend.dense_attention(same, same, same), same.flatten(1), atol=5e-3, rtol=0)
