"""Between actions and bins."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from foretell import ControlOptions
from foretell.vla.policy import ActionSpace, ActionTokenizer

SPACE = ActionSpace.uniform([-2, 5, -1], [2, 5, 1], [2])


@given(st.floats(-10, 10))
def test_a_value_comes_back_within_half_a_bin_or_at_the_nearest_end(value):
    (action,) = SPACE.decode(SPACE.encode(np.full((1, 3), value)).flatten())
    assert (np.abs(action - np.clip(value, [-2, 5, -1], [2, 5, 1])) <= np.array([2, 0, 1]) / 255 + 1e-9).all()


def test_a_scheduled_gripper_is_forced_as_the_policy_would_write_it():
    from_0_to_1 = ActionSpace(
        SPACE.values, (2,), (0.5,), SPACE.profile
    )  # as OpenVLA's is, within bins from -1 to 1
    tokenizer = ActionTokenizer(from_0_to_1, ControlOptions(gripper_values=(1, -1)))
    tokens = tokenizer.encode(np.array([[0.0, 5, 1], [0.0, 5, -1]]))
    assert tokens[2::3] == [127, 255]
    assert tokenizer.decode(tokens)[:, 2].tolist() == [1, -1]
