"""Training a policy on a dataset: what its file records, what is left out, and what a stopped run leaves."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretell import Controller, InputError, ModelOptions, Observation, OptionError
from foretell.models.weights import Weights
from foretell.training import loop
from foretell.training.run import Run
from foretell.training.vla import ceed, policy
from foretell.training.vla.dataset import Dataset, hold_out
from foretell.training.vla.profile import Trajectories
from foretell.training.vla.targets import decide_absolute, find_absolute, find_unmeasured
from foretell.vla.profile import Feedback
from foretell.vla.small import resize_images
from tests.lerobot import shade, write_dataset

TIME = np.linspace(0, 30, 600)[:, None]
TARGETS = np.sin(TIME * [1.0, 1.3, 0.7]) * [300, 500, 200] + 2000
FOLLOWER = np.sin((TIME - 0.15) * [1.0, 1.3, 0.7]) * [300, 500, 200] + 2000
SWITCH, STILL = np.sin(TIME * 0.4) > 0, np.ones_like(TIME)


@pytest.mark.parametrize(
    ("states", "actions", "expected"),
    [
        ([FOLLOWER], [TARGETS], [0, 1, 2]),
        ([TIME, FOLLOWER[:, ::-1]], [TARGETS], [3, 2, 1]),
        ([FOLLOWER, 905 * STILL], [TARGETS, 900 * STILL], [0, 1, 2, 3]),  # a joint that sags
        ([FOLLOWER, SWITCH], [TARGETS, SWITCH], [0, 1, 2, None]),
        ([FOLLOWER], [TARGETS, np.cos(5 * TIME)], [0, 1, 2, None]),  # a mobile base's speed
        ([FOLLOWER, 0 * STILL], [TARGETS - FOLLOWER, 0 * STILL], [None] * 4),  # displacements
        ([FOLLOWER], [2000 - FOLLOWER], [None] * 3),  # a velocity towards a fixed goal
        ([FOLLOWER, 0 * STILL, 0 * STILL], [TARGETS, 0 * STILL, 0 * STILL], [0, 1, 2, 3, 4]),  # padding
        ([FOLLOWER], [TARGETS, TARGETS[:, :1] + 40 * np.sin(9 * TIME)], [0, 1, 2, None]),  # moves alike
        ([FOLLOWER[:, :0]], [TARGETS], [None] * 3),
    ],
)
def test_absolute_targets_are_found_in_the_data(states, actions, expected):
    found = find_absolute(np.hstack(states), np.hstack(actions))
    assert found == [None if i is None else Feedback(i) for i in expected]


def test_a_state_in_other_units_is_converted():
    found = find_absolute((FOLLOWER - 2048) / 652, TARGETS)
    assert np.array(found) == pytest.approx(np.array([[i, 652, 2048] for i in range(3)]), rel=0.01)


def test_a_joint_whose_state_counts_the_other_way_is_converted():
    found = find_absolute(FOLLOWER * [1, -1, 1], TARGETS)
    assert np.array(found) == pytest.approx(np.array([[0, 1, 0], [1, -1, 0], [2, 1, 0]]), rel=0.01, abs=20)


def trajectories(states, actions):
    """For episodes of 200 rows."""
    episodes = np.arange(len(actions)) // 200
    max_step = np.abs(np.diff(actions, axis=0))[np.diff(episodes) == 0].max(0)
    return Trajectories(states, actions[:, None], actions, episodes, max_step)


@pytest.mark.parametrize("unit", [1, 2000])
def test_a_velocity_towards_a_fixed_goal_is_no_target(unit):
    position = np.outer([unit, -unit, unit / 2], 0.97 ** np.arange(200)).reshape(-1, 1)
    data = trajectories(np.hstack([FOLLOWER, position]), np.hstack([TARGETS, -position]))
    source = SimpleNamespace(action_names=[*"abcd"], state_names=None, grippers=[])
    assert decide_absolute(data, source, "auto") == [*map(Feedback, range(3)), None]


def unmeasured(states, actions, names=None):
    data = trajectories(states, actions)
    return find_unmeasured(data, find_absolute(states, actions), names or [""] * actions.shape[1], [])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.tuples(*[st.floats(1400, 2600)] * 3),
    st.floats(1e-3, 10),
    st.lists(st.integers(0, 2), unique=True),
)
def test_each_target_is_measured_or_refused_wherever_its_zero_is(zero, unit, recorded):
    states, actions = ((FOLLOWER - zero) * unit)[:, recorded], (TARGETS - zero) * unit
    expected = [Feedback(recorded.index(d)) if d in recorded else None for d in range(3)]
    assert find_absolute(states, actions) == expected
    assert unmeasured(states, actions) == [d for d in range(3) if d not in recorded]


SPEEDS = np.gradient(TARGETS, axis=0)
FROM_REST = np.sin(np.arange(600)[:, None] % 200 * [0.05, 0.07, 0.03])


@pytest.mark.parametrize(
    ("states", "actions", "names", "expected"),
    [
        ([FOLLOWER], [SPEEDS], None, []),
        ([FOLLOWER[:, :2]], [SPEEDS], None, []),  # The state lacks a rotation.
        ([FOLLOWER[:, :0]], [FROM_REST], None, []),
        ([FOLLOWER[:, :0]], [np.random.default_rng(0).uniform(-1, 1, (600, 3))], None, []),
        ([FOLLOWER[:, :0]], [SPEEDS], ["delta_x", "delta_y", "delta_z"], []),
        ([FOLLOWER[:, :0]], [FROM_REST], ["a.pos", "b.pos", "c.pos"], [0, 1, 2]),  # Its home pose is 0.
        ([FOLLOWER], [TARGETS, FROM_REST[:, :1]], ["a", "b", "c", "swivel"], [3]),
        ([FOLLOWER], [TARGETS, FROM_REST[:, :1]], ["a", "b", "c", "x.vel"], []),
        ([FOLLOWER, FROM_REST[:, :1].cumsum(0)], [TARGETS, FROM_REST[:, :1]], None, []),  # odometry
        ([FOLLOWER], [TARGETS, 900 * STILL], None, [3]),
        ([SPEEDS], [TARGETS], None, [0, 1, 2]),  # The state has only the joints' velocities.
        ([SPEEDS], [TARGETS - 2000], None, [0, 1, 2]),
        ([FOLLOWER[:, :0]], [TARGETS], [f"delta_arm.{joint}.pos" for joint in "abc"], [0, 1, 2]),
    ],
)
def test_a_value_that_is_shown_to_be_a_velocity_needs_no_measurement(states, actions, names, expected):
    assert unmeasured(np.hstack(states), np.hstack(actions), names) == expected


@pytest.mark.parametrize(
    ("tasks", "counts"),
    [
        (np.tile(range(6), 200), [5] * 6),  # as the simulator's experts number their episodes
        (np.tile([0, 1], 20), [2, 2]),
        (np.repeat([0, 1], [30, 10]), [3, 1]),
        (np.array([0, 1, 2, 2]), [0, 0, 1]),
        (np.array([0, 1]), [0, 1]),
    ],
)
def test_held_out_episodes_are_spread_over_the_tasks(tasks, counts):
    assert np.bincount(tasks[hold_out(tasks)]).tolist() == counts


def position(episode, step):
    return [1000 + 200 * episode + 10 * step, 2000 - 100 * episode - 2 * step]


@pytest.fixture
def run(tmp_path):
    data = write_dataset(
        tmp_path / "data",
        "v2.1",
        codec="libx264",
        lengths=(6,) * 4,
        names=["shoulder", "elbow"],
        state=position,
        action=lambda episode, step: position(episode, step + 1),
        task=lambda *_: 0,
    )
    model = ModelOptions(device="cpu", threads=1)
    return Run(data=data, output=tmp_path / "p.safetensors", work=tmp_path / "work", model=model, epochs=1)


def test_a_policy_for_absolute_targets_beats_the_baseline_and_records_its_robot(run):
    result = policy.train(replace(run, horizon=3, epochs=40))
    # From steps 1 to 5 the baseline trails by 1, 2 and 3 steps of 10 and of 2, up to the episode's end.
    assert result["baseline_chunk_error"] == pytest.approx(6 * (3 * 6 + 3 + 1) / 12)
    assert (result["chunk_ratio"] < 0.3, result["held_out_episodes"]) == (True, [1])
    profile = Weights.load(run.output, "policy").settings["profile"]
    assert profile["absolute"] == [[0, 1, 0], [1, 1, 0]]
    assert (profile["max_step"], profile["max_lag"]) == ([10, 2], [0, 0])
    assert (profile["state_low"], profile["state_high"]) == ([1000, 1690], [1650, 2000])
    picture = np.full((64, 64, 3), shade(2, 0), np.uint8)
    with Controller(replace(run.model, model=str(run.output))) as trained:
        chunk = trained.act(seen := Observation({"front": picture}, "open the drawer", [1403, 1797]))
    assert (len(chunk.actions), chunk.actions[0]) == (3, pytest.approx((1413, 1795), abs=2))
    assert chunk.stats.passes <= 2

    # Distillation could only teach it to copy its own tokens.
    student = replace(run, model=replace(run.model, model=str(run.output)), output=run.work / "student")
    assert ceed.train(student)["moments"] == 0
    with Controller(replace(run.model, model=str(student.output))) as distilled:
        assert distilled.act(seen).actions == chunk.actions


def test_an_episode_that_cannot_be_read_is_named_and_left_out_each_time(run, caplog):
    next(run.data.rglob("episode_000001.mp4")).unlink()
    for _ in range(2):  # The second run reads the cache.
        caplog.clear()
        result = policy.train(replace(run, episodes="0-2"))
        assert (result["moments"], result["held_out_episodes"], result["skipped_episodes"]) == (6, [2], [1])
        assert (
            "Left out episode 1: " in caplog.text and "episode_000001.mp4: the file is missing" in caplog.text
        )
    with pytest.raises(InputError, match=r"no episode can be read; episode 1: .*missing"):
        policy.train(replace(run, episodes="1,"))


def test_a_dataset_whose_tasks_alternate_has_each_held_out(run, tmp_path):
    data = write_dataset(tmp_path / "tasks", lengths=(1,) * 20)
    dataset = Dataset(replace(run, data=data), 2, resize_images)
    assert sorted(dataset.instruction_ids[dataset.val_rows].tolist()) == [0, 1]
    assert sorted(dataset.val_rows + dataset.train_rows) == list(range(20))


def test_the_user_can_say_what_the_actions_are(run, tmp_path):
    policy.train(replace(run, actions="relative"))
    assert Weights.load(run.output, "policy").settings["profile"]["absolute"] == [None, None]
    with pytest.raises(OptionError, match=r"no value of the state follows x, y, z$"):
        policy.train(replace(run, data=write_dataset(tmp_path / "other", state=None), actions="absolute"))


def test_a_target_that_the_state_does_not_measure_is_refused_unless_it_is_allowed(run, tmp_path):
    def arm(name, elbow):
        return write_dataset(
            tmp_path / name,
            lengths=(6,) * 4,
            names=["shoulder", "elbow"],
            state=lambda episode, step: [position(episode, step)[0], 0],
            action=lambda episode, step: [position(episode, step + 1)[0], elbow + 900 * (episode % 2) + step],
        )

    def absolute(**changes):
        return Dataset(replace(run, **changes), 2, resize_images).action_settings()["profile"]["absolute"]

    with pytest.raises(OptionError, match=r"follows elbow, so nothing would limit the robot's first move"):
        absolute(data=(targets := arm("targets", 5000)))
    assert absolute(data=targets, actions="unmeasured") == [Feedback(0), None]
    with pytest.raises(OptionError, match="follows elbow"):
        absolute(data=arm("around zero", -450))


@pytest.mark.parametrize("old", [None, b"an earlier policy"])
def test_a_stopped_run_leaves_its_best_weights_and_replaces_no_file(run, monkeypatch, old):
    def stop(*_):
        raise KeyboardInterrupt

    best = run.output.with_suffix(".partial.safetensors") if old else run.output
    if old:
        run.output.write_bytes(old)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_save_state", stop)
        policy.train(replace(run))
    assert Weights.load(best, "policy").about["result"]["error"] > 0
    if old:
        assert run.output.read_bytes() == old
        best.unlink()
    policy.train(run)
    assert list(run.output.parent.glob("*.safetensors")) == [run.output]
    assert "chunk_error" in Weights.load(run.output, "policy").about["result"]
