"""Observations in and chunks out, on a tiny random policy."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foretell import (
    Controller,
    ControlOptions,
    InputError,
    ModelError,
    ModelOptions,
    OptionError,
    UnavailableError,
)
from foretell.decoding import scheduler
from foretell.decoding.generation import Prefill
from foretell.models.weights import Weights
from foretell.vla.runner import ChunkTokens
from foretell.vla.small import load_network
from tests.tiny_policy import SHAPE, observation, write_tiny_policy

PLAIN = ControlOptions(draft="none")
BIN = 2 / 255


def load(path, precision="fp32"):
    return Controller(ModelOptions(model=path, precision=precision, device="cpu", threads=1))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_policy(tmp_path_factory.mktemp("policy") / "tiny.safetensors")


@pytest.fixture(scope="module")
def controller(path):
    with load(path) as loaded:
        yield loaded
    assert loaded._runner.policy.decoder.pool.used == 0


def in_turn(controller, observations, options):
    """Each observation is sent when the one before has its reply."""
    requests = queue.SimpleQueue()
    with controller.control(iter(requests.get, None), options) as chunks:
        replies = [requests.put(item) or next(chunks) for item in observations]
        requests.put(None)
        assert list(chunks) == []
    return replies


def before_each_pass(controller, monkeypatch, hook):
    def step(requests, step=controller._runner.loop.step):
        if not all(isinstance(request, Prefill) for request in requests):
            hook()
        step(requests)

    monkeypatch.setattr(controller._runner.loop, "step", step)


def test_the_shared_decoder_computes_what_training_does(controller, path):
    seen, (shape, network) = observation(), load_network(path, Weights.load(path, "policy"))
    tokens = torch.tensor(shape.space.encode(np.array(controller.act(seen, PLAIN).actions))).view(1, -1)
    state = torch.tensor(shape.standardize([seen.state])).float()
    parts = network.senses(
        torch.tensor(seen.images["front"])[None, None],
        torch.tensor([shape.tokenize(seen.instruction)]),
        state,
    )
    assert network(torch.cat(parts, 1), tokens).argmax(2).tolist() == tokens.tolist()


def test_each_input_changes_the_actions(controller):
    changes = [{}, {"images": observation(1).images}, {"instruction": "close the window"}, {"state": [2] * 4}]
    chunks = [controller.act(observation(**change)) for change in changes]
    chunks.append(controller.act(observation(), ControlOptions(crop=0.5)))
    assert len({chunk.actions for chunk in chunks}) == 5
    assert controller.act(observation(instruction="Open the  drawer!")).actions == chunks[0].actions


@pytest.mark.parametrize("draft", ["auto", "repeat"])
def test_drafts_change_no_action_wherever_they_start(controller, draft):
    observations = [observation(seed, step=step) for seed, step in enumerate([0, 4, 4, 30, 2])]
    plain, drafted = (in_turn(controller, observations, ControlOptions(draft=d)) for d in ("none", draft))
    assert [chunk.actions for chunk in drafted] == [chunk.actions for chunk in plain]
    assert {(c.status, c.confirmed, c.stats.tokens, c.stats.lossy) for c in plain + drafted} == {
        ("complete", 8, 32, ())
    }
    assert {chunk.stats.passes for chunk in plain} == {32}


def test_jacobi_starts_from_the_last_chunk_of_the_same_episode(controller):
    first, again, other = in_turn(controller, [observation(episode=e) for e in (1, 1, 2)], ControlOptions())
    assert again.stats.passes == 1 < first.stats.passes == other.stats.passes < 32


def test_a_shorter_horizon_is_the_start_of_the_chunk(controller):
    assert (
        controller.act(observation(), ControlOptions(horizon=1)).actions
        == controller.act(observation()).actions[:1]
    )


def test_early_exit_is_flagged_and_says_what_is_confirmed(controller):
    exact, early = (controller.act(observation(), ControlOptions(early_exit=n)) for n in (32, 2))
    assert (exact.stats.lossy, early.stats.lossy, early.stats.passes) == ((), ("early_exit",), 2)
    assert (len(early.actions), early.status, early.stats.tokens) == (8, "complete", 32)
    assert early.confirmed < 8
    assert early.actions[: early.confirmed] == exact.actions[: early.confirmed]


def test_early_exit_from_a_chunk_longer_than_a_pass_leaves_no_value_unpredicted(tmp_path):
    wide = replace(SHAPE, low=[-1.0] * 13, high=[1.0] * 13)
    with load(write_tiny_policy(tmp_path / "wide", wide), "int8") as loaded:
        chunk = loaded.act(observation(), ControlOptions(early_exit=1))
    assert 1 < chunk.stats.passes <= 8
    assert np.shape(chunk.actions) == (8, 13)
    assert len(set(chunk.actions[-1])) > 6


def test_tolerance_keeps_near_guesses_and_never_a_grippers(controller):
    seen = observation()
    chunk = controller.act(seen, ControlOptions(tolerance=(255,)))
    assert chunk.stats.lossy == ("tolerance_acceptance",)
    assert chunk.actions[0][:3] == pytest.approx([BIN / 2] * 3)  # the first guess
    assert chunk.actions[0][3] != pytest.approx(BIN / 2)
    assert controller.act(seen, ControlOptions(tolerance=(0,))).actions == controller.act(seen).actions


def test_keep_visual_is_flagged(controller):
    whole, half = (controller.act(observation(), ControlOptions(keep_visual=share)) for share in (1, 0.5))
    assert half.stats.lossy == ("keep_visual",)
    assert half.actions != whole.actions


def test_scheduled_actions_come_back_as_sent_and_condition_the_rest(controller):
    free = controller.act(observation())
    same, other = (
        controller.act(observation(scheduled=rows)) for rows in (free.actions[:3], [[0.123, 5, -1, 1]] * 3)
    )
    assert (same.actions, same.forced, same.stats.tokens) == (free.actions, 3, 20)
    assert other.actions[:3] == ((0.123, 5, -1, 1),) * 3
    assert other.actions[3:] != free.actions[3:]


def test_limits_hold_across_chunks_and_leave_the_gripper_to_its_convention(controller):
    options = ControlOptions(max_action=(0.5,), max_change=(0.1, 0.2, 0.3, 0), gripper_values=(7, -7))
    first, second = in_turn(controller, [observation(0), observation(1, step=3)], options)
    done = np.array([*first.actions[:3], *second.actions])
    assert np.abs(done[:, :3]).max() <= 0.5
    assert (np.abs(np.diff(done[:, :3], axis=0)) <= np.array([0.1, 0.2, 0.3]) + 1e-12).all()
    assert (first.stats.lossy, first.grippers) == (("limits",), (3,))
    assert [a[3] for a in first.actions] == [
        -7 if a[3] > 0 else 7 for a in controller.act(observation(0)).actions
    ]


def test_reuse_needs_a_steady_motion_and_a_like_picture_and_is_capped(controller, monkeypatch):
    def reused(tokens, observations):
        def write(task):
            yield
            return ChunkTokens(tokens, len(tokens))

        monkeypatch.setattr(controller._runner, "generate", write)
        chunks = in_turn(controller, observations, ControlOptions(max_reuses=2))
        assert all(chunk.confirmed == (0 if chunk.stats.lossy else 8) for chunk in chunks)
        return [chunk.stats.lossy == ("action_reuse",) for chunk in chunks]

    steady, still = [255, 200, 0, 255] * 8, [observation(step=step) for step in range(5)]
    assert reused(steady, still) == [False, True, True, False, True]
    assert reused([*steady[:-4], 255, 128, 0, 255], still[:2]) == [False, False]
    assert reused([*steady[:-1], 0], still[:2]) == [False, False]
    for change in ({"images": observation(1).images}, {"instruction": "close the drawer"}, {"episode": 1}):
        assert reused(steady, [still[0], observation(**change)]) == [False, False]


@pytest.mark.parametrize(("passes", "status", "count"), [(3, "expired", 0), (10, "partial", 3)])
def test_at_a_deadline_only_confirmed_whole_actions_return(controller, monkeypatch, passes, status, count):
    seen = observation(scheduled=[[0, 0, 0, 1]], deadline=1000, episode=4, step=9)
    whole, done = controller.act(seen), []
    before_each_pass(controller, monkeypatch, lambda: done.append(1))
    clock = SimpleNamespace(
        monotonic=lambda: time.monotonic() + 2000 * (len(done) >= passes), perf_counter=time.perf_counter
    )
    monkeypatch.setattr(scheduler, "time", clock)
    chunk = controller.act(seen, PLAIN)
    assert (chunk.episode, chunk.step, chunk.status, chunk.confirmed) == (4, 9, status, count)
    assert chunk.actions == whole.actions[:count]


def test_a_state_that_overflows_the_policy_is_refused_even_with_no_margin(controller):
    with pytest.raises(InputError, match="not finite; state"):
        controller.act(observation(state=[1e300] * 4), ControlOptions(state_margin=np.inf))


def test_an_observation_that_is_late_already_is_not_decoded(controller):
    chunk = controller.act(observation(deadline=1e-9))
    assert (chunk.status, chunk.actions, chunk.stats.passes) == ("expired", (), 0)


def test_the_newest_observation_wins_and_the_replaced_are_told(controller, monkeypatch):
    started, sent = threading.Event(), threading.Event()
    before_each_pass(controller, monkeypatch, lambda: (started.set(), sent.wait()))

    def observations():
        yield observation(step=0)
        started.wait()
        yield from (observation(step=step) for step in (1, 2, 3))
        sent.set()

    replies = [(chunk.step, chunk.status, len(chunk.actions)) for chunk in controller.control(observations())]
    assert replies == [(1, "replaced", 0), (2, "replaced", 0), (0, "complete", 8), (3, "complete", 8)]


def test_robots_at_once_get_the_actions_that_they_would_alone(controller):
    def act(seed):
        return controller.act(observation(seed), ControlOptions(draft=["auto", "none"][seed % 2])).actions

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(act, range(12))) == [act(seed) for seed in range(12)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": [0.0] * 3}, "state has 3 values, and this policy needs 4"),
        ({"state": [1e300] * 4}, r"state\[0\] is 1e\+300, far outside the training data's -3 to 3"),
        (
            {"images": {"wrist": b""}},
            r"images has the cameras \['wrist'\], and this policy needs \['front'\]",
        ),
        ({"images": {"front": np.zeros((3, 96, 96), np.uint8)}}, r"images\['front'\]: "),
        ({"instruction": "make tea"}, "instruction 'make tea' is not one .* 'open the drawer'"),
        ({"scheduled": [[0.0] * 3]}, "scheduled has actions of 3 values"),
        ({"scheduled": [[0.0] * 4] * 8}, "scheduled has 8 actions"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused_by_field_and_the_stream_goes_on(
    controller, changes, message
):
    with pytest.raises(InputError, match=message) as raised:
        controller.act(observation(**changes))
    bad, good = in_turn(controller, [observation(step=5, **changes), observation()], PLAIN)
    assert (bad.step, bad.status, bad.actions, bad.error, good.status) == (
        5,
        "refused",
        (),
        str(raised.value),
        "complete",
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"state": [0, float("nan")]},
        {"state": [[0.0]]},
        {"state": "up"},
        {"scheduled": [[0.0], [0.0, 1.0]]},
        {"scheduled": [[float("inf")]]},
        {"images": {}},
        {"images": [b""]},
        {"instruction": None},
        {"step": -1},
        {"episode": 0.5},
        {"deadline": 0},
        {"deadline": float("nan")},
    ],
)
def test_a_malformed_observation_names_its_field(changes):
    with pytest.raises(InputError, match=f"^{next(iter(changes))}"):
        observation(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"norm_key": "bridge_orig"},
        {"horizon": 9},
        {"tolerance": (1, 1, 1, 1)},
        {"tolerance": (1, 1)},
        {"tolerance": (1.5,)},
        {"tolerance": (1,), "draft": "none"},
        {"early_exit": 2, "draft": "repeat"},
        {"max_action": 1.0},
        {"max_change": (float("nan"),)},
        {"gripper_values": (1,)},
        {"crop": 0},
        {"step_margin": 0},
        {"state_margin": float("nan")},
        {"draft": "eagle"},
    ],
)
def test_a_bad_option_is_named_before_any_observation(controller, changes):
    with pytest.raises(OptionError, match=next(iter(changes))):
        controller.control([], ControlOptions(**changes))


def test_a_damaged_or_missing_policy_is_refused(path, tmp_path):
    weights = Weights.load(path, "policy")
    del weights.tensors["slots"]
    weights.save(tmp_path / "damaged")
    with pytest.raises(ModelError, match="whole policy"):
        load(str(tmp_path / "damaged"))
    with pytest.raises(ModelError, match=r"cannot read .*gone\.safetensors"):
        load(str(tmp_path / "gone.safetensors"))


def test_a_fault_in_the_inputs_or_a_closed_model_ends_the_stream(path):
    with load(path) as loaded:
        chunks = loaded.control([observation(), "a frame"])
        assert next(chunks).status == "complete"
        with pytest.raises(InputError, match="not str"):
            next(chunks)
    with pytest.raises(UnavailableError):
        list(loaded.control([observation()]))
