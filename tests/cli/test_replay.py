"""`foretell replay`, around a stand-in whose errors are known, and around real policies."""

import contextlib
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import foretell
from foretell import Chunk, ControlOptions, Stats
from foretell.training.vla import policy as policy_recipe
from tests.lerobot import ramp, shade, write_dataset
from tests.tiny_policy import write_tiny_policy

REMOTE = ("--server", "127.0.0.1:1")


class FakeClient(contextlib.nullcontext):
    """Of its two actions, x is off by 0.25 and 0.75, and the gripper closes a step late."""

    def __init__(self):
        super().__init__(self)
        self.streams, self.seen = [], []

    def control(self, observations, options):
        self.streams.append(options)
        for seen in observations:
            self.seen.append(seen)
            actions = np.array([ramp(seen.episode, seen.step + ahead) for ahead in (0, 1)])
            actions[:, 0] += 0.25, 0.75
            actions[0, 3] = seen.step >= 3
            place, stats = {"episode": seen.episode, "step": seen.step}, Stats(tokens=8, passes=3)
            if seen.instruction.isprintable():
                yield Chunk(**place, status="complete", actions=tuple(map(tuple, actions)), stats=stats)
            else:
                yield Chunk(**place, status="refused", error=f"cannot {seen.instruction}")


@pytest.fixture
def client(monkeypatch):
    fake = FakeClient()
    monkeypatch.setattr(foretell, "Client", lambda address: fake)
    return fake


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_errors_are_those_worked_out_by_hand(invoke, client, tmp_path):
    result = invoke("replay", write_dataset(tmp_path), *REMOTE, "--format", "json")
    first, _, _, total = lines(result)
    assert (result.returncode, len(client.streams)) == (0, 1)
    assert (first["episode"], first["frames"], first["gripper_agreement"]) == (0, 5, 0.8)
    assert first["dimensions"][0] == {
        "name": "x",
        "first": {"mean": 0.25, "max": 0.25},
        "chunk": {"mean": (5 * 0.25 + 4 * 0.75) / 9, "max": 0.75},
        "baseline_first": {"mean": 0.5, "max": 0.5},
        "baseline_chunk": {"mean": (4 * 0.5 + 3 * 1) / 7, "max": 1},
    }
    assert (total["episode"], total["episodes"], total["frames"], total["gripper_agreement"]) == (
        None,
        3,
        12,
        0.75,
    )
    assert total["dimensions"][0]["chunk"]["mean"] == (12 * 0.25 + 9 * 0.75) / 21
    # The policy's gripper is wrong in 3 first actions. The baseline's x, z and gripper trail the ramp.
    # Both leave out each episode's first frame.
    assert total["chunk_ratio"] == pytest.approx((9 * 0.25 + 6 * 0.75 + 3) / (10.5 + 21 + 8))
    assert (total["stats"]["tokens"], total["stats"]["passes"]) == (96, 36)


def test_flags_choose_what_is_sent(invoke, client, tmp_path):
    write_dataset(tmp_path, cameras=[f"observation.images.{name}" for name in "abc"])
    flags = "--episodes 2 --every 3 --camera front=b --camera c --instruction wave --format json"
    result = invoke("replay", tmp_path, *REMOTE, *flags.split())
    assert [(seen.episode, seen.step) for seen in client.seen] == [(0, 0), (0, 3), (1, 0), (1, 3)]
    last = client.seen[-1]
    greys = {name: np.mean(image) for name, image in last.images.items()}
    assert greys == {"front": shade(1, 3, 1), "c": shade(1, 3, 2)}
    assert (last.instruction, last.state) == ("wave", (1, 3, 0.25, 1))
    assert lines(result)[-1]["dimensions"][0]["baseline_first"]["max"] == 0.5  # of the step before


@pytest.mark.parametrize(
    ("selection", "expected"),
    [("1", [0]), ("9", [0, 1, 2]), ("1,", [1]), ("1-1", [1]), ("0,", [0]), ("2, 0 - 1,1", [0, 1, 2])],
)
def test_episodes_are_a_count_or_a_list(invoke, client, tmp_path, selection, expected):
    result = invoke("replay", write_dataset(tmp_path), *REMOTE, "--episodes", selection, "--format", "json")
    assert [line["episode"] for line in lines(result)] == [*expected, None]


def test_the_plot_has_each_chunk_at_its_frame_over_the_recording(invoke, client, tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    data, plot = write_dataset(tmp_path / "data", names=["$x^$", "y", "z", "w"]), tmp_path / "plot.PNG"
    result = invoke("replay", data, *REMOTE, "--episodes", "1-2", "--every", 3, "--plot", plot)
    assert (result.returncode, Image.open(plot).format) == (0, "PNG")
    panel = figures[0].axes[0]
    recorded, predicted = ([line.tolist() for line in each.get_segments()] for each in panel.collections)
    assert (panel.get_title("left"), recorded[1]) == ("$x^$", [[4, 0], [5, 0.5], [6, 1]])
    assert predicted == [[[0, 0.25], [1, 1.25]], [[3, 1.75]], [[4, 0.25], [5, 1.25]]]


def test_flags_become_control_options(invoke, client, tmp_path):
    options = {"draft": "jacobi", "horizon": 4, "norm_key": "arm", "crop": 0.9, "gripper_values": (-1, 1)}
    options |= {"max_action": (0.5,), "max_change": (0.1, 0.2), "early_exit": 2, "tolerance": (1, 2)}
    options |= {"keep_visual": 0.5, "max_reuses": 3, "reuse_change": 0.1, "step_margin": 2, "state_margin": 1}
    assert set(options) == set(ControlOptions.declared())
    flags = [f"--{name.replace('_', '-')}={','.join(map(str, np.ravel(v)))}" for name, v in options.items()]
    invoke("replay", write_dataset(tmp_path), *REMOTE, *flags)
    invoke("replay", tmp_path, *REMOTE)
    assert client.streams == [ControlOptions(**options), ControlOptions()]


def test_the_others_go_on_after_a_refused_or_broken_episode(invoke, client, tmp_path):
    write_dataset(tmp_path, "v2.1", names=["x\x1b[2J\n", "y", "z", "w"], tasks=("wave", "ring\x07"))
    (tmp_path / "data/chunk-000/episode_000000.parquet").unlink()
    result = invoke("replay", tmp_path, *REMOTE, "--format", "json")
    broken, refused, good, total = lines(result)
    assert "episode_000000.parquet" in broken["error"]
    assert refused == {"episode": 1, "error": "at frame 0: cannot ring\x07"}
    assert (result.returncode, good["episode"], total["frames"], total["gripper_agreement"]) == (
        1,
        2,
        3,
        None,
    )
    result = invoke("replay", tmp_path, *REMOTE)
    assert re.search(r"^  y +0 / 0 ", result.stdout, re.MULTILINE)
    assert "error: episode 1: at frame 0: cannot ring" in result.stderr
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--camera front=top", r"no camera 'top'; it has \['front'\]"),
        ("--camera front=", "POLICY_NAME=DATASET_NAME"),
        ("--camera front --camera front", "twice"),
        ("--plot plot.txt", "must end in .png"),
        ("--every 0", "--every"),
        ("--episodes 0", "--episodes"),
        ("--episodes 1..2", "a list such as 0-19,25"),
        ("--episodes 2-1", "backwards"),
        ("--episodes 0-3", "no episode 3; they run from 0 to 2"),
    ],
)
def test_bad_options_are_one_line(invoke, client, tmp_path, flags, cause):
    result = invoke("replay", write_dataset(tmp_path), *REMOTE, *flags.split())
    assert (result.returncode, result.stdout, client.streams) == (2, "", [])
    assert re.fullmatch(rf"error: .*{cause}.*\n", result.stderr)


def test_another_robots_actions_are_refused(invoke, tmp_path):
    write_dataset(tmp_path, action=lambda *_: [0, 1], names=None, lengths=(1,))
    result = invoke(
        "replay", tmp_path, "--model", write_tiny_policy(tmp_path / "p.safetensors"), "--threads", 1
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "the policy's actions have 4 values, and the dataset's 2" in result.stderr


_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["ray"] = None
import foretell
from foretell.cli.app import create_app

class Stream:
    def __init__(self, observations, options):
        self.observations = observations

    def __iter__(self):
        for seen in self.observations:
            yield foretell.Chunk(episode=0, step=seen.step, status="complete", actions=((0.0,) * 4,) * 64)

    def close(self):
        pass

foretell.Client.control = Stream
for command in (["replay", sys.argv[1]], ["rollout", "--episodes", "1"]):
    assert create_app(command[0])([*command, "--server", "127.0.0.1:1"], standalone_mode=False) == 0
"""


def test_with_a_server_neither_robot_command_needs_torch(tmp_path):
    command = [sys.executable, "-c", _WITHOUT_TORCH, write_dataset(tmp_path, codec="libx264")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "in all, 3 episodes: 12 frames" in result.stdout
    assert "drawer-open, seed 0: failure after 200 steps" in result.stdout


def test_a_policy_trained_on_a_dataset_follows_it(invoke, tmp_path, monkeypatch):
    # More steps for the same work.
    monkeypatch.setattr(policy_recipe, "HPARAMS", policy_recipe.HPARAMS._replace(batch_size=4))
    moves = np.array([[10, -3, 0.5, 200, 0], [30, -7, -0.5, 100, 1]])
    data = write_dataset(
        tmp_path / "data",
        codec="libx264",
        cameras=("observation.images.top", "observation.images.wrist"),
        lengths=(2,) * 5,
        names=["a", "b", "c", "d", "gripper"],
        action=lambda episode, step: moves[episode % 2],
        state=lambda episode, step: [episode % 2, step, 3],
        grey=lambda episode, step, camera: 40 + 150 * ((episode + camera) % 2),
    )
    policy, work = tmp_path / "policy.safetensors", tmp_path / "work"
    flags = ("--threads", 1, "--device", "cpu")
    trained = invoke("train", "policy", "--data", data, "-o", policy, "--work", work, "--epochs", 40, *flags)
    assert trained.returncode == 0, trained.stderr
    result = invoke("replay", data, "--model", policy, "--format", "json", *flags)
    total = lines(result)[-1]
    errors = np.array([dimension["chunk"]["mean"] for dimension in total["dimensions"]])
    # Always guessing the middle would be off by half of each range.
    assert (errors / np.ptp(moves, axis=0) < 0.15).all(), errors
    assert (result.returncode, total["frames"], total["gripper_agreement"]) == (0, 10, 1)
