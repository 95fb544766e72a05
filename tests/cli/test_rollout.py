"""`foretell rollout`: in the simulator with a random policy, and around a stand-in for the episodes."""

import contextlib
import json
import re
import sys

import av
import numpy as np
import pytest

import foretell
from foretell import InputError, ModelError
from foretell.cli.commands import rollout
from foretell.sim.rollout import Episode
from foretell.sim.tasks import RATE, TASKS
from tests.tiny_policy import write_tiny_policy

REMOTE = ("rollout", "--server", "127.0.0.1:1")
COLOUR = (200, 90, 30)


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Opening succeeds, and closing fails. The tasks in the set are refused."""
    refused = set()

    def rollouts(policy, tasks, episodes, seed, options, *, realtime, record):
        for number in range(episodes):
            task = tasks[number % len(tasks)]
            if task in refused:
                raise InputError("unknown instruction")
            if record is not None:
                record(iter(np.full((10, 32, 48, 3), COLOUR, np.uint8)))
            yield Episode(task, seed + number // len(tasks), "open" in task, dry_steps=int(realtime))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(foretell, "Client", lambda address: contextlib.nullcontext())
    monkeypatch.setattr(rollout, "rollouts", rollouts)
    return refused


def test_an_episode_in_the_simulator(invoke, tmp_path, monkeypatch):
    monkeypatch.setattr("foretell.sim.rollout.MAX_STEPS", 12)
    policy, video = write_tiny_policy(tmp_path / "policy.safetensors"), tmp_path / "film.mp4"
    flags = "--episodes 1 --task window-close --seed 7 --early-exit 2 --threads 1 --format json"
    result = invoke("rollout", "--model", policy, "--video", video, *flags.split())
    episode = json.loads(result.stdout)
    latency, stats = episode.pop("latency"), episode.pop("stats")
    counts = {"steps": 12, "chunks": 3, "dry_steps": 0, "missed_deadlines": 0}
    assert episode == {"task": "window-close", "success": False, "seed": 7, **counts}
    assert (list(latency), latency["count"]) == (["count", "p50", "p95", "worst"], 3)
    assert (stats["tokens"], stats["lossy"]) == (3 * 8 * 4, ["early_exit"])
    assert (result.returncode, result.stderr.splitlines()[-1]) == (0, "0 of 1 episodes succeeded (0%)")
    with av.open(str(video)) as container:
        frames = list(container.decode(video=0))
    assert frames[-1].time == pytest.approx(12 / RATE)
    assert frames[0].to_ndarray(format="rgb24").std() > 10


def test_an_instruction_replaces_the_tasks_own(invoke, tmp_path):
    policy = write_tiny_policy(tmp_path / "policy.safetensors")
    result = invoke("rollout", "--model", policy, "--episodes", 1, "--threads", 1, "--instruction", "Tug it!")
    assert result.returncode == 1
    assert "drawer-open, seed 0: instruction 'Tug it!' is not one that this policy knows" in result.stderr


def test_by_default_each_task_runs_once(invoke, stand_in):
    result = invoke(*REMOTE)
    assert [line.split(",")[0] for line in result.stdout.splitlines()] == list(TASKS)
    assert (result.returncode, result.stderr) == (0, "3 of 6 episodes succeeded (50%)\n")
    assert "1 dry steps" in invoke(*REMOTE, "--realtime").stdout


def test_the_others_go_on_after_a_refusal(invoke, stand_in):
    stand_in.add("drawer-close")
    tasks = list(TASKS)[:3]
    result = invoke(
        *REMOTE, "--episodes", 7, "--seed", 4, "--format", "json", *(f"--task={t}" for t in tasks)
    )
    episodes = [(e["task"], e["seed"], "error" in e) for e in map(json.loads, result.stdout.splitlines())]
    assert episodes == [(task, seed, task in stand_in) for seed in (4, 5, 6) for task in tasks][:7]
    assert result.returncode == 1
    assert "error: drawer-close, seed 5: unknown instruction" in result.stderr


@pytest.mark.parametrize(("name", "codec"), [("a:b.mp4", "h264"), ("film.GIF", "gif")])
def test_all_episodes_are_in_one_video(invoke, stand_in, tmp_path, name, codec):
    assert invoke(*REMOTE, "--episodes", 2, "--video", name).returncode == 0
    with av.open(str(tmp_path / name)) as container:
        frames = list(container.decode(video=0))
        assert container.streams.video[0].codec_context.name == codec
    assert [frame.time for frame in frames] == pytest.approx(np.arange(20) / 20)
    assert frames[-1].to_ndarray(format="rgb24").mean((0, 1)) == pytest.approx(COLOUR, abs=4)


def test_a_failed_start_leaves_the_videos_path_as_it_was(invoke, tmp_path, monkeypatch):
    def fail(options):
        raise ModelError("no such model")

    monkeypatch.setattr(foretell, "Controller", fail)
    (tmp_path / "old.mp4").write_text("old")
    assert [invoke("rollout", "--video", tmp_path / name).returncode for name in ("old.mp4", "new.mp4")] == [
        1,
        1,
    ]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--video absent/film.mp4", "cannot write absent/film.mp4"),
        ("--video film.avi", r"\.mp4 or \.gif"),
        ("--task door-open", "no task 'door-open'.*drawer-open"),
        ("--episodes 0", "--episodes"),
        ("--seed -1", "--seed"),
        ("--draft eagle", "--draft.*jacobi"),
        ("--tolerance 1.5", "--tolerance takes whole numbers"),
        ("--max-action 1,,2", "--max-action takes numbers"),
        ("--early-exit 2 --draft none", "early_exit"),
        ("--model m --server 127.0.0.1:1", "--model cannot be used with --server"),
    ],
)
def test_bad_options_are_refused_before_a_policy_loads(invoke, stand_in, monkeypatch, flags, cause):
    monkeypatch.setattr(foretell, "Controller", None)
    result = invoke("rollout", *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(rf"error: .*{cause}.*\n", result.stderr)


def test_a_missing_simulator_names_the_extra(invoke, monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld", None)
    result = invoke("rollout")
    assert (result.returncode, "foretell[sim]" in result.stderr) == (1, True)
