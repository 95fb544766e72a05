import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from whisper import timing

from foretell.asr.whisper.timing import dtw, find_alignment


@given(st.integers(1, 12), st.integers(1, 40), st.integers(0, 1000))
def test_warping_matches_whispers_own(rows, columns, seed):
    cost = np.random.default_rng(seed).standard_normal((rows, columns))
    tokens, times = timing.dtw(torch.from_numpy(cost))
    assert dtw(cost).tolist() == times[np.diff(tokens, prepend=-1) > 0].tolist()


def test_tokens_start_where_their_attention_does_despite_a_spike():
    attention = torch.full((2, 3, 100), 1e-4)
    for token, (first, last) in enumerate([(0, 20), (20, 70), (70, 100)]):
        attention[:, token, first:last] = 0.02
    attention[:, 2, 30] = 0.9
    assert find_alignment(attention).tolist() == pytest.approx([0, 0.4, 1.4], abs=0.021)


def test_one_token_and_one_position_align():
    assert find_alignment(torch.ones(2, 1, 1)).tolist() == [0]
