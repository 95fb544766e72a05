import json
import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from foretell import InputError, OptionError, UnavailableError
from foretell.media.lerobot import LeRobotDataset, readers
from tests.lerobot import TASKS, ramp, shade, write_dataset, write_rows, write_video

DATA, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
VIDEO, INFO = "videos/observation.images.front/chunk-000/file-000.mp4", "meta/info.json"


def edit(path, change):
    """`change` alters the JSON, or the list of rows."""
    if path.suffix == ".json":
        change(content := json.loads(path.read_text()))
        path.write_text(json.dumps(content))
    else:
        change(rows := pq.read_table(path).to_pylist())
        write_rows(path, rows)


def read(folder, every=1):
    return list(LeRobotDataset(folder, every).moments())


@pytest.mark.parametrize(
    ("version", "codec"),
    [("v2.0", None), ("v2.1", "libx264"), ("v3.0", None), ("v3.0", "libx264"), ("v3.0", "libsvtav1")],
)
def test_each_layout_gives_the_frames_that_were_written(tmp_path, version, codec):
    cameras = ("observation.images.wrist.left", "observation.image")
    write_dataset(tmp_path, version, codec=codec, cameras=cameras, task=lambda _, step: step % 2)
    for every in (1, 3):
        dataset, moments = LeRobotDataset(tmp_path, every), read(tmp_path, every)
        assert (dataset.frames, dataset.grippers) == (12, (3,))
        steps = [(e, step) for e, length in enumerate((5, 4, 3)) for step in range(0, length, every)]
        assert [moment[:2] for moment in moments] == steps
        for episode, step, images, instruction, state, actions in moments:
            assert list(images) == ["wrist.left", "image"]
            greys = [np.mean(image) for image in images.values()]
            assert greys == pytest.approx([shade(episode, step, camera) for camera in (0, 1)], abs=4)
            assert (instruction, state.tolist()) == (TASKS[step % 2], [episode, step, 0.25, 1])
            assert actions.tolist() == [ramp(episode, later) for later in range(step, 5 - episode)]


def test_a_video_is_opened_once_for_all_its_episodes(tmp_path, monkeypatch):
    opened, read_frames = [], readers.read_frames
    monkeypatch.setattr(
        readers, "read_frames", lambda path, s: opened.append(path.name) or read_frames(path, s)
    )
    read(write_dataset(tmp_path, codec="libx264"))
    assert opened == ["file-000.mp4", "file-001.mp4"]


def test_episodes_may_be_in_any_order_within_a_video(tmp_path):
    def swap(rows):
        for key in [key for key in rows[0] if key.endswith("_timestamp")]:
            rows[0][key], rows[1][key] = rows[1][key], rows[0][key]

    edit(write_dataset(tmp_path, codec="libx264", lengths=(2, 2)) / EPISODES, swap)
    greys = [np.mean(moment.images["front"]) for moment in read(tmp_path)]
    assert greys == pytest.approx([shade(episode, step) for episode in (1, 0) for step in (0, 1)], abs=4)


def test_no_state_one_value_and_a_named_column_of_tasks(tmp_path):
    write_dataset(tmp_path, state=None, action=lambda _, step: [step], names=None, task=lambda *_: 7)
    write_rows(tmp_path / "meta/tasks.parquet", [{"task_index": 7, "task": "wave"}])
    moment = read(tmp_path)[3]
    assert (moment.state.shape, moment.actions.tolist(), moment.instruction) == ((0,), [[3], [4]], "wave")


@pytest.mark.parametrize(
    ("names", "expected", "grippers"),
    [
        (["a", "Left_Gripper", "b", "gripper.pos"], "a Left_Gripper b gripper.pos", (1, 3)),
        ({"motors": ["a", "b", "c", "gripper"]}, "a b c gripper", (3,)),
        ({"gripper": 2, "a": 0, "b": 1, "c": 3}, "a b gripper c", (2,)),
        ({"arm": ["a", "b", "c"], "gripper": ["gap"]}, "arm.a arm.b arm.c gripper.gap", (3,)),
        ([["a", "b", "c", "d"]], "a b c d", ()),
        (["actions"], "action_0 action_1 action_2 action_3", ()),
    ],
)
def test_names_say_which_dimensions_are_grippers(tmp_path, names, expected, grippers):
    dataset = LeRobotDataset(write_dataset(tmp_path, names=names, lengths=(1,)))
    assert (list(dataset.action_names), dataset.grippers) == (expected.split(), grippers)


def test_depth_is_not_a_camera(tmp_path):
    depth = {"observation.images.depth": {"dtype": "video", "info": {"video.is_depth_map": True}}}
    edit(write_dataset(tmp_path) / INFO, lambda info: info["features"].update(depth))
    assert list(read(tmp_path)[0].images) == ["front"]


def test_identity_follows_the_files_and_every(tmp_path):
    first = LeRobotDataset(write_dataset(tmp_path)).identity
    assert LeRobotDataset(tmp_path).identity == first != LeRobotDataset(tmp_path, 2).identity
    edit(tmp_path / DATA, lambda rows: rows[0].update(action=[9.0, 8.0, 7.0, 6.0]))
    assert LeRobotDataset(tmp_path).identity != first


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_any_missing_or_truncated_file_is_named(tmp_path, version):
    write_dataset(tmp_path, version, codec="libx264", lengths=(3, 2))
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2 - 5])
        with pytest.raises(InputError, match=re.escape(str(path))):
            read(tmp_path)
        path.unlink()
        with pytest.raises(
            InputError, match="episodes" if "episodes" in path.parts else re.escape(str(path))
        ):
            read(tmp_path)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (INFO, {"codebase_version": "v1.6"}, "codebase_version is 'v1.6'"),
        (INFO, {"fps": "fast"}, "'fps' must be a number"),
        (INFO, {"fps": 0}, "fps"),
        (INFO, {"total_frames": 13}, "total_frames is 13"),
        (INFO, {"features": {}}, "'action' is missing"),
        (INFO, {"features": {"action": {"dtype": "float32", "shape": [2, 2]}}}, "'action': its shape"),
        (INFO, {"features": {"action": {"dtype": "", "shape": [4], "names": ["a", "b"]}}}, "and 2 names"),
        (INFO, {"data_path": "../other.parquet"}, "data_path leads out"),
        (INFO, {"data_path": "data\\..\\..\\other.parquet"}, "data_path leads out"),
        (INFO, {"video_path": "/{video_key}.mp4"}, "video_path leads out"),
        (INFO, {"data_path": "{file_index.real}"}, "data_path .* is not a path"),
        (INFO, {"data_path": "{shard}"}, "data_path .* is not a path"),
        (EPISODES, {"episode_index": 0}, "listed twice"),
        (EPISODES, {"data/file_index": None}, "data/file_index"),
        (DATA, {"action": [0.0, float("nan"), 0.0, 0.0]}, r"episode 0: action\[1\] is nan at frame 1"),
        (DATA, {"observation.state": [0.0]}, "observation.state must have 4 numbers"),
        (DATA, {"task_index": 5}, "task_index 5"),
        (DATA, {"episode_index": 1}, "4 rows, and its length is 5"),
        (DATA, {"frame_index": 3}, "frame_index"),
        (DATA, {"timestamp": 0.0}, "timestamp must rise"),
    ],
)
def test_a_bad_field_is_named(tmp_path, name, change, cause):
    write_dataset(tmp_path, codec="libx264")
    edit(tmp_path / name, lambda content: (content if name == INFO else content[1]).update(change))
    with pytest.raises(InputError, match=f"{re.escape(str(tmp_path / name))}: .*{cause}"):
        read(tmp_path)


@pytest.mark.parametrize("cell", [{"bytes": None, "path": "frame.png"}, {"bytes": b"text", "path": ""}])
def test_a_bad_picture_is_named(tmp_path, cell):
    edit(write_dataset(tmp_path) / DATA, lambda rows: rows[6].update({"observation.images.front": cell}))
    with pytest.raises(InputError, match=r"episode 1: observation\.images\.front at frame 1"):
        read(tmp_path)


def test_a_short_video_is_noticed_even_if_its_last_frames_are_skipped(tmp_path):
    write_video(write_dataset(tmp_path, codec="libx264") / VIDEO, [0] * 8)
    with pytest.raises(InputError, match=r"file-000\.mp4: the video ends before"):
        read(tmp_path, every=10)


def test_every_must_be_positive_and_pyarrow_installed(tmp_path, monkeypatch):
    with pytest.raises(OptionError, match="every"):
        LeRobotDataset(write_dataset(tmp_path), 0)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UnavailableError, match=r"foretell\[sim\]"):
        read(tmp_path)
