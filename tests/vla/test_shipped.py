"""The shipped policies, in the real simulator."""

from contextlib import closing

import numpy as np
import pytest

from foretell import Controller, ControlOptions, ModelOptions, Observation
from foretell.sim.experts import Experts
from foretell.sim.rollout import rollouts, run_episode
from foretell.sim.scene import Scene
from foretell.sim.tasks import CAMERA, TASKS


def episodes(policy, count=6, **options):
    return list(rollouts(policy, list(TASKS), count, 500, ControlOptions(**options)))


def passes(played):
    return sum(episode.stats.passes for episode in played) / sum(len(e.latencies) for e in played)


def test_the_policy_does_the_tasks_and_jacobi_changes_only_the_passes():
    with Controller(ModelOptions(precision="fp32", device="cpu", threads=1)) as policy:
        plain, jacobi = episodes(policy, draft="none"), episodes(policy)
    assert sum(episode.success for episode in jacobi) >= 5
    assert [episode.actions for episode in jacobi] == [episode.actions for episode in plain]
    assert passes(jacobi) < 8 < passes(plain) == 32


def test_the_distilled_policy_does_them_in_two_passes():
    with Controller(ModelOptions(model="metaworld-distilled", device="cpu", threads=1)) as policy:
        played = episodes(policy, early_exit=2)
    assert sum(episode.success for episode in played) >= 5
    assert passes(played) <= 2


def test_the_policy_on_smolvlm_follows_new_wordings_in_one_pass():
    wordings = {"drawer-open": "Hook the handle and pull.", "drawer-close": "Mind shutting that drawer?"}
    with Controller(ModelOptions(model="metaworld-vlm", device="cpu", threads=1)) as policy:
        for task, wording in wordings.items():
            with closing(Scene(task)) as scene:
                scene.instruction = wording
                assert run_episode(policy, scene, 500, ControlOptions(early_exit=1)).success
                seen = Observation({CAMERA: scene.picture()}, wording, scene.state.tolist())
            plain, jacobi = (policy.act(seen, ControlOptions(draft=draft)) for draft in ("none", "jacobi"))
            assert jacobi.actions == plain.actions
            assert jacobi.stats.passes < 8


def test_it_closes_the_faucet_when_each_chunk_comes_three_steps_late():
    def succeeds(seed):
        scene.reset(np.random.default_rng(seed))
        old = None
        for _ in range(25):
            seen = Observation({CAMERA: scene.picture()}, scene.instruction, scene.state.tolist())
            new = policy.act(seen).actions
            if any(map(scene.step, new[:4] if old is None else (*old[4:7], new[3]))):
                return True
            old = new
        return False

    with Controller(ModelOptions(device="cpu", threads=1)) as policy, closing(Scene("faucet-close")) as scene:
        assert sum(map(succeeds, range(6))) >= 5


@pytest.mark.parametrize("thing", ["drawer", "window", "faucet"])
def test_the_tasks_of_a_pair_start_alike_and_unfinished(thing):
    starts = []
    for verb in ("open", "close"):
        with closing(Scene(f"{thing}-{verb}")) as scene:
            scene.reset(np.random.default_rng(0))
            starts.append(np.concatenate([scene.picture().flatten(), scene.state]))
            assert not any(scene.step([0, 0, 0, 0]) for _ in range(10))
    np.testing.assert_allclose(*starts, atol=1e-6)


def test_the_experts_moments_are_in_order_and_hold_a_chunk_each():
    moments = list(Experts(1).moments())
    assert {moment.instruction for moment in moments} == set(TASKS.values())
    assert {(m.images["front"].size, m.state.shape, m.actions.shape) for m in moments} == {
        ((96, 96), (4,), (8, 4))
    }
    places = [(moment.episode, moment.step) for moment in moments]
    assert places == sorted(set(places))
