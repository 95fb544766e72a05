"""No observation gets an action beyond the limits. The policies are random, and so as violent as any."""

from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foretell import ControlLoop, ControlOptions, InputError, ModelError
from foretell.models.weights import Weights
from foretell.vla.limits import Limits
from foretell.vla.profile import Feedback, RobotProfile
from foretell.vla.runner import ChunkTokens
from foretell.vla.small import load_network
from tests.pipelines.test_control import in_turn, load
from tests.tiny_policy import SHAPE, observation, write_tiny_policy

# Two joints in ticks, a velocity, and a gripper. The state has them in another order, and one in radians.
PROFILE = RobotProfile(
    state_names=["elbow", "shoulder", "load", "gripper"],
    state_low=[1.0, 1000, -1, 0],
    state_high=[2.0, 3000, 1, 100],
    action_low=[1000, 1000, -1, 0],
    action_high=[3000, 2000, 1, 100],
    max_step=[40, 20, 0.4, 8],
    absolute=[Feedback(1), Feedback(0, 1000), None, Feedback(3)],
    max_lag=[60, 30, 0, 10],
)
ARM = replace(
    SHAPE,
    state_mean=[1.5, 2000, 0, 50],
    state_deviation=[0.3, 600, 1, 30],
    low=[-400, -400, -1, -60],
    high=[400, 400, 1, 60],
    profile=asdict(PROFILE),
)
STATE, POSITION, ABSOLUTE = [1.5, 2000, 0, 50], np.array([2000, 1500, 0, 50]), [0, 1, 3]
STEPS = 1.25 * np.array(PROFILE.max_step) + 1e-9


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    weights = Weights.load(path := write_tiny_policy(tmp_path_factory.mktemp("arm") / "arm", ARM), "policy")
    weights.tensors["head.weight"] *= 30  # so that the expected bin is far from the middle
    weights.save(Path(path))
    with load(path) as loaded:
        yield loaded


def steps(start, actions):
    return np.abs(np.diff([start, *actions], axis=0))


def write_tokens(controller, monkeypatch, tokens):
    def write(request):
        yield
        return ChunkTokens(tokens, len(tokens))

    monkeypatch.setattr(controller._runner, "generate", write)


def around(low, high):
    """Vectors that are mostly near this range, and now and then anywhere."""
    near = st.tuples(
        *(st.floats(a - 0.55 * (b - a), b + 0.55 * (b - a)) for a, b in zip(low, high, strict=True))
    )
    anywhere = st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * len(low))
    return st.integers(0, 7).flatmap(lambda n: anywhere if n == 7 else near)


OBSERVATIONS = st.builds(
    observation,
    st.integers(0, 3),
    state=around(PROFILE.state_low, PROFILE.state_high),
    scheduled=st.lists(around(PROFILE.action_low, PROFILE.action_high), max_size=2),
    episode=st.sampled_from([0, 0, 0, 1]),
    step=st.integers(0, 12),
)
LOSSY = [{"early_exit": 1}, {"tolerance": (255,)}, {"max_reuses": 3, "reuse_change": 1}, {"keep_visual": 0.3}]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(OBSERVATIONS, min_size=1, max_size=3), st.just({}) | st.sampled_from(LOSSY))
def test_no_observation_gets_an_action_beyond_the_limits(arm, observations, options):
    for seen, chunk in zip(observations, in_turn(arm, observations, ControlOptions(**options)), strict=True):
        elbow, shoulder, _, gripper = seen.state
        # The two narrow ranges have their margins measured on a fifth of the median range, which is 51.
        excess = np.abs(np.subtract(seen.state, STATE)) - [0.5 + 5.1, 2000, 1 + 5.1, 100]
        if chunk.status == "refused":
            assert not chunk.actions and (seen.scheduled or excess.max() > -1e-9)
            continue
        assert excess.max() < 1e-9
        new, position = (
            np.array(chunk.actions[chunk.forced :]),
            np.array([shoulder, 1000 * elbow, 0, gripper]),
        )
        start = np.array(seen.scheduled[-1]) if seen.scheduled else position
        # Only an earlier chunk of the stream lets the first action start from where the arm lags behind.
        lag = np.array(PROFILE.max_lag) * (not seen.scheduled and seen is not observations[0])
        assert (np.abs(new[0] - start) <= STEPS + lag)[ABSOLUTE].all()
        assert (steps(new[0], new[1:]) <= STEPS).all()
        reach = np.where([True, True, False, True], start + lag * np.array([[-1], [1]]), 0)
        low, high = np.minimum(PROFILE.action_low, reach[0]), np.maximum(PROFILE.action_high, reach[1])
        assert ((low <= new) & (new <= high)).all()


def test_the_limits_are_what_holds_this_policy_back(arm):
    seen = observation(state=STATE)
    free, limited = arm.act(seen, ControlOptions(step_margin=np.inf)), arm.act(seen)
    assert (steps(POSITION, free.actions).max(0) > 2 * STEPS).all()
    assert (free.max_change, limited.max_change) == ((), (50, 25, 0.5, 10))
    assert limited.stats.lossy == ("limits",)


def test_max_change_starts_from_the_measured_state_and_only_tightens(arm):
    chunk = arm.act(observation(state=STATE), ControlOptions(max_change=(20, 500, 0.1, 0)))
    assert chunk.max_change == (20, 25, 0.1, 10)
    assert steps(POSITION, chunk.actions).max(0)[ABSOLUTE] == pytest.approx([20, 25, 10])


def test_a_stream_goes_on_from_its_last_action_unless_the_arm_is_elsewhere(arm):
    options, seen = ControlOptions(max_change=(2,)), observation(state=STATE)
    first, lagging = in_turn(arm, [seen, replace(seen, step=8)], options)
    assert steps(first.actions[-1], lagging.actions)[:, :2].max() <= 2
    _, moved = in_turn(arm, [seen, observation(state=[1.5, 2800, 0, 50], step=8)], options)
    assert abs(moved.actions[0][0] - 2800) <= 60 + 2


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"state": [1.5, -3.1, 0, 50]}, {}, r"state\[1\] \(shoulder\) is -3.1, far outside .* 1000 to 3000"),
        ({"scheduled": [[2000, 1.5, 0, 50]]}, {}, r"scheduled\[0\]\[1\] is 1.5, far outside"),
        ({}, {"max_action": (1800,)}, "value 0 of the action at 2000, .* beyond max_action, 1800"),
    ],
)
def test_an_observation_that_allows_no_safe_action_is_refused_by_name(arm, changes, options, message):
    with pytest.raises(InputError, match=message):
        arm.act(observation(**{"state": STATE, **changes}), ControlOptions(**options))


def test_an_arm_outside_the_range_may_hold_still_and_goes_no_further(arm, monkeypatch):
    seen, options = observation(state=[1.5, -500, 0, 50]), ControlOptions(state_margin=1)
    for token, step in ((0, 0), (128, 0), (255, 50)):
        write_tokens(arm, monkeypatch, [token] * 32)
        assert [a[0] for a in arm.act(seen, options).actions] == [-500 + step * n for n in range(1, 9)]


def test_gripper_values_replace_a_grippers_limits(arm):
    chunk = arm.act(
        observation(state=STATE, scheduled=[[2000, 1500, 0, 999]]), ControlOptions(gripper_values=(-999, 999))
    )
    assert {abs(action[3]) for action in chunk.actions} == {999}


def test_the_middle_bin_holds_still_and_a_reused_chunk_keeps_its_targets(arm, monkeypatch):
    def chunks(tokens):
        write_tokens(arm, monkeypatch, tokens)
        later = observation(state=[1.5, 2030, 0, 50], step=2)
        return in_turn(arm, [observation(state=STATE), later], ControlOptions(max_reuses=1))

    still, _ = chunks([128] * 32)
    assert {tuple(np.take(action, ABSOLUTE)) for action in still.actions} == {(2000, 1500, 50)}
    line = POSITION + np.outer(np.arange(1, 9), [15, 0, 0, 0])
    first, reused = chunks(ARM.space.encode(line, POSITION).flatten().tolist())
    assert reused.stats.lossy == ("action_reuse",)
    assert np.array(reused.actions[:6]) == pytest.approx(np.array(first.actions[2:]), abs=2)
    line[-1] = line[-3]  # It turns back, though its last two positions point alike.
    assert chunks(ARM.space.encode(line, POSITION).flatten().tolist())[1].stats.lossy == ()


def test_absolute_targets_decode_as_their_expected_bins_whatever_the_draft(arm):
    seen, path = observation(state=STATE, scheduled=[POSITION]), arm.info.model
    network, free = load_network(path, Weights.load(path, "policy"))[1], {"step_margin": np.inf}
    plain, drafted = (arm.act(seen, ControlOptions(draft=draft, **free)) for draft in ("none", "auto"))
    assert (plain.actions, plain.stats.lossy) == (drafted.actions, ())
    tokens = torch.tensor(ARM.space.encode(np.array(plain.actions), POSITION))
    inputs = seen.images["front"][None], ARM.tokenize(seen.instruction), np.float32(ARM.standardize(STATE))
    prompt = torch.cat(network.senses(*(torch.tensor(each)[None] for each in inputs)), 1)
    logits = network(prompt, tokens.view(1, -1)).view(8, 4, -1)
    expected = (logits.softmax(2) @ torch.arange(256.0)).round().long()
    expected[:, 2] = logits[:, 2].argmax(1)
    assert tokens[1:].tolist() == expected[1:].tolist()


def test_the_control_loop_keeps_the_limits_from_its_first_tick(arm):
    done = [POSITION]

    def observe():
        shoulder, elbow, _, gripper = done[-1]
        return observation(len(done), state=[elbow / 1000, shoulder, 0, gripper])

    with ControlLoop(arm, observe, None) as loop:
        done.extend(tick.action for tick in islice(loop, 60))
    assert (steps(done[0], done[1:]) <= STEPS)[:, ABSOLUTE].all()


def write_released(path, **statistics):
    """A file of 0.1.0, which has no profile."""
    weights = Weights.load(write_tiny_policy(path, replace(SHAPE, **statistics)), "policy")
    del weights.settings["profile"]
    weights.save(path)
    return str(path)


def test_a_released_file_of_an_arm_is_limited_by_the_statistics_that_it_has(tmp_path):
    state = [2000, 1500, 2500, 50]
    ranges = {"low": [1500, 1000, 2400, 0], "high": [2500, 2000, 2600, 100]}
    path = write_released(tmp_path / "old", state_mean=state, state_deviation=[300, 300, 20, 30], **ranges)
    with load(path) as old:
        for options, limits in (({}, [125, 125, 25]), ({"max_change": (20,)}, [20] * 3)):
            chunk = old.act(observation(state=state), ControlOptions(**options))
            assert steps(state, chunk.actions).max(0)[:3] == pytest.approx(limits)
        with pytest.raises(InputError, match=r"state\[0\] is 0.3, far outside"):
            old.act(observation(state=[0.3, 0.1, -1, 0.5]))


def test_a_released_file_of_an_arm_may_have_more_in_its_state_than_positions():
    profile = RobotProfile.infer([2000, 1500, 0, 0], [300, 300, 9, 9], [1500, 1000], [2500, 2000], [])
    assert (profile.absolute, profile.max_step) == ([Feedback(0), Feedback(1)], [100, 100])


def released_space(states, actions):
    """With the statistics that 0.1.0 recorded."""
    low, high = np.quantile(actions, [0.001, 0.999], axis=0).tolist()
    statistics = {"state_mean": states.mean(0).tolist(), "state_deviation": states.std(0).tolist()}
    return replace(SHAPE, **statistics, low=low, high=high, grippers=[]).space


SWEEPS = np.sin(np.linspace(0, 60, 2000)[:, None] * [1.0, 1.3, 0.7]) * [50, 80, 30]
# Each range is centred, or leans from 0 as far as to leave it out.
POSES = st.tuples(*[st.floats(-2, 2)] * 3).map(lambda lean: SWEEPS + np.multiply(lean, [50, 80, 30]))
UNITS = st.floats(0.01, 20)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(POSES, UNITS, st.integers(1, 3), st.integers(0, 1900))
def test_a_released_arm_has_its_first_move_limited_unless_every_range_is_centred(poses, unit, measured, row):
    states, actions = unit * poses[:-3, :measured], unit * poses[3:]
    space, widths = released_space(states, actions), np.ptp(actions, axis=0)[:measured]
    if (np.abs(states.mean(0)) < 0.2 * widths).all() and not space.profile.is_absolute.any():
        return
    limits = Limits(space, ControlOptions())
    start = limits.start(states[row], np.empty((0, 3)), None)
    for token in (0, 255):
        first = limits.clip(space.decode([token] * 3), start)[0, :measured]
        assert (np.abs(first - states[row]) <= 0.125 * widths).all()


@settings(max_examples=200, deadline=None, derandomize=True)
@given(POSES, UNITS, st.floats(0.9, 1.1))
def test_a_released_file_of_velocities_is_never_taken_for_an_arm(poses, rate, forwards):
    velocities = 30 * rate * np.gradient(poses, axis=0)
    velocities[velocities > 0] *= forwards
    assert not released_space(poses, velocities).profile.is_absolute.any()


@pytest.mark.parametrize(
    ("mean", "values"),
    [
        ([10, -30, 25, 0], None),
        ([10, -30], "[2]"),
        ([], "[0, 1, 2]"),
        ([0.2, -0.5, 0.4, 0], "[0, 1, 2]"),  # radians
        ([25, 10, -70, 0], "[0, 1, 2]"),
    ],
)
def test_a_released_file_whose_targets_are_not_measured_opens_with_a_warning(tmp_path, caplog, mean, values):
    deviation = [max(map(abs, mean), default=0)] * len(mean)
    ranges = {"low": [-40, -90, -30, 0], "high": [60, 30, 80, 1]}
    path = write_released(tmp_path / "old", state_mean=mean, state_deviation=deviation, **ranges)
    with load(path) as old:
        seen = observation(state=mean, scheduled=[[10, -30, 25, 0]])
        chunk = old.act(seen, ControlOptions(max_change=(2,)))
    assert steps(chunk.actions[0], chunk.actions[1:])[:, :3].max() == pytest.approx(2)
    assert f"whether values {values} of its actions" in caplog.text if values else not caplog.text


def test_a_released_file_of_displacements_keeps_its_actions(tmp_path, caplog):
    with load(write_released(tmp_path / "old")) as old:
        chunk = old.act(observation(), ControlOptions())
    assert (chunk.stats.lossy, chunk.max_change, caplog.text) == ((), (), "")


@pytest.mark.parametrize(
    "damage", [{"max_step": [1]}, {"max_step": [np.nan] * 4}, {"absolute": [[9, 1, 0]] * 4}, {"other": 1}]
)
def test_a_damaged_profile_is_refused(tmp_path, damage):
    with pytest.raises(ModelError, match="whole policy"):
        load(write_tiny_policy(tmp_path / "damaged", replace(ARM, profile=ARM.profile | damage)))
