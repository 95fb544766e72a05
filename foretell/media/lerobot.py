"""Reads a local robot dataset in LeRobot's format: its folder `meta`, its Parquet rows and its videos."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL.Image import Image

from foretell.api.control import MAX_VALUES
from foretell.api.errors import InputError, OptionError
from foretell.api.extras import require_extra
from foretell.media.demonstrations import Moment, select_episodes
from foretell.media.picture import load_picture
from foretell.media.reader import error_prefix
from foretell.media.video import TimedFrame, read_frames

T = TypeVar("T")

VERSIONS = ("v2.0", "v2.1", "v3.0")

# The second names are those of datasets converted for openpi.
_ACTION_KEYS, _STATE_KEYS = ("action", "actions"), ("observation.state", "state")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")
_PANDAS_INDEX = "__index_level_0__"  # where v3.0 has the tasks' text, unless the index was named
_RANGE_EPISODES = 200
_EVERY_FRAME = 1e-6  # an interval, in seconds, at which `read_frames` skips no frame


class _Camera(NamedTuple):
    key: str
    video: bool  # Otherwise its pictures are in the Parquet files.


class _Vector(NamedTuple):
    key: str
    size: int


class _Clip(NamedTuple):
    path: Path
    start: float = 0.0
    end: float = math.inf


class _Episode(NamedTuple):
    number: int
    length: int
    data: Path
    clips: dict[str, _Clip]  # by the camera's key


class _Metadata:
    """The folder `meta`: the features, the tasks, and where each episode's rows and videos are."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._info_path = folder, folder / "meta" / "info.json"
        self.files = [self._info_path]
        """The files that were read."""
        with error_prefix(str(self._info_path)):
            self._info = info = _read_json(self._info_path)[0]
            if (version := _field(info, "codebase_version", str)) not in VERSIONS:
                raise InputError(f"codebase_version is {version!r:.80}, and must be {' or '.join(VERSIONS)}")
            self._v3 = version == "v3.0"
            self._read_features(_field(info, "features", dict))
            self.fps = _field(info, "fps", float)
            self._chunks_size = 1 if self._v3 else _field(info, "chunks_size", int)
            if not (self.fps and self._chunks_size):
                raise InputError("fps and chunks_size must be above 0")
        self._videos = [camera.key for camera in self.cameras.values() if camera.video]
        self.tasks = self._tasks()
        self.episodes = self._episodes()

    def _read_features(self, features: dict[str, Any]) -> None:
        if (action := _vector(features, _ACTION_KEYS)) is None:
            raise InputError("the feature 'action' is missing")
        self.cameras: dict[str, _Camera] = {}
        for key, feature in features.items():
            with error_prefix(f"feature {key!r}"):
                dtype = _field(feature, "dtype", str)
                if dtype in ("image", "video") and not _is_depth(feature):
                    name = key.removeprefix("observation.images.").removeprefix("observation.")
                    if name in self.cameras:
                        raise InputError(f"it and {self.cameras[name].key!r} are both the camera {name!r}")
                    self.cameras[name] = _Camera(key, dtype == "video")
        with error_prefix(f"feature {action.key!r}"):
            self.action_names = _names(features[action.key].get("names"), action.size)
        self.action, self.state = action, _vector(features, _STATE_KEYS)
        self.state_names: tuple[str, ...] = ()
        if self.state is not None:
            with suppress(InputError):  # Only messages use them.
                names = tuple(_flatten(features[self.state.key].get("names")))
                self.state_names = names if len(names) == self.state.size else ()

    def _records(self, path: Path) -> list[Any]:
        self.files.append(path)
        with error_prefix(str(path)):
            if path.suffix == ".jsonl":
                return _read_json(path)
            return list(_read_parquet(path, lambda name: not name.startswith("stats/")).to_pylist())

    def _tasks(self) -> dict[int, str]:
        path = self._folder / "meta" / ("tasks.parquet" if self._v3 else "tasks.jsonl")
        records, tasks = self._records(path), dict[int, str]()
        with error_prefix(str(path)):
            for record in records:
                if (number := _field(record, "task_index", int)) in tasks:
                    raise InputError(f"task_index {number} is listed twice")
                unnamed = "task" not in record and _PANDAS_INDEX in record
                tasks[number] = _field(record, _PANDAS_INDEX if unnamed else "task", str)
        return tasks

    def _episodes(self) -> list[_Episode]:
        source = self._folder / "meta" / ("episodes" if self._v3 else "episodes.jsonl")
        episodes: dict[int, _Episode] = {}
        for path in sorted(source.glob("*/*.parquet")) if self._v3 else [source]:
            for record in self._records(path):
                episode = self._episode(record, path)
                if episodes.setdefault(episode.number, episode) is not episode:
                    raise InputError(f"{path}: episode_index {episode.number} is listed twice")
        if not episodes:
            raise InputError(f"{source}: no episodes are listed")
        frames = sum(episode.length for episode in episodes.values())
        for name, count in (("total_episodes", len(episodes)), ("total_frames", frames)):
            if (total := self._info.get(name, count)) != count:
                raise InputError(f"{self._info_path}: {name} is {total!r:.80}, and {source} has {count}")
        return [episodes[number] for number in sorted(episodes)]

    def _episode(self, record: Any, source: Path) -> _Episode:
        with error_prefix(str(source)):
            number, length = _field(record, "episode_index", int), _field(record, "length", int)
            if not length:
                raise InputError(f"episode {number} has length 0")
            data_fields = self._path_fields(record, "data")
            video_fields = {key: self._path_fields(record, f"videos/{key}") for key in self._videos}
            ends = ("from", "to") if self._v3 else ()
            spans = {
                key: [_field(record, f"videos/{key}/{end}_timestamp", float) for end in ends]
                for key in video_fields
            }
        with error_prefix(str(self._info_path)):
            clips = {
                key: _Clip(self._path("video_path", video_key=key, **video_fields[key]), *spans[key])
                for key in video_fields
            }
            return _Episode(number, length, self._path("data_path", **data_fields), clips)

    def _path_fields(self, record: Any, prefix: str) -> dict[str, int]:
        if self._v3:
            return {name: _field(record, f"{prefix}/{name}", int) for name in ("chunk_index", "file_index")}
        number = record["episode_index"]
        return {"episode_index": number, "episode_chunk": number // self._chunks_size}

    def _path(self, name: str, **values: int | str) -> Path:
        """Fill in a path template. With `str.format`, a template could read attributes or fill the memory."""
        template = _field(self._info, name, str)
        try:
            text = _PLACEHOLDER.sub(lambda match: format(values[match[1]], match[2] or ""), template)
        except (KeyError, ValueError):
            text = template
        if "{" in text or "\0" in text:
            raise InputError(f"{name} {template!r:.200} is not a path made from {', '.join(values)}")
        # Windows has the more ways to leave a folder. Links are followed: the hub's cache consists of them.
        if (parts := PureWindowsPath(text)).anchor or ".." in parts.parts:
            raise InputError(f"{name} leads out of the dataset's folder, to {text!r:.200}")
        return self._folder / text


def _is_depth(feature: dict[str, Any]) -> bool:
    infos = [info for key in ("info", "video_info") if isinstance(info := feature.get(key), dict)]
    return any(info.get("video.is_depth_map") or info.get("is_depth_map") for info in infos)


def _vector(features: dict[str, Any], keys: tuple[str, ...]) -> _Vector | None:
    key = next((key for key in keys if key in features), None)
    if key is None:
        return None
    with error_prefix(f"feature {key!r}"):
        match shape := _field(features[key], "shape", list):
            case [int(size)] if 1 <= size <= MAX_VALUES:
                return _Vector(key, size)
        raise InputError(f"its shape must be one size from 1 to {MAX_VALUES}, not {shape!r:.80}")


def _names(spec: object, size: int) -> tuple[str, ...]:
    names = _flatten(spec)
    if len(names) == size:
        return tuple(names)
    if len(names) > 1:
        raise InputError(f"it has {size} values and {len(names)} names")
    return tuple(f"action_{index}" for index in range(size))  # One name is that of the whole axis.


def _flatten(names: object) -> list[str]:
    match names:
        case None:
            return []
        case str():
            return [names]
        case list():
            return [name for part in names for name in _flatten(part)]
        case dict() if all(isinstance(index, int) for index in names.values()):
            return sorted(names, key=names.__getitem__)
        case dict() if len(names) == 1:  # {"motors": [...]}
            return _flatten(list(names.values()))
        case dict():
            return [f"{group}.{name}" for group, part in names.items() for name in _flatten(part)]
    raise InputError(f"its names must be text, not {names!r:.80}")


class _Rows:
    """One episode's rows, as a PyArrow table."""

    def __init__(self, table: Any, name: str) -> None:
        self._table, self.name = table, name

    def numbers(self, vector: _Vector) -> np.ndarray:
        """[steps, size]. A vector of one value is stored as a plain number."""
        key, size = vector
        try:
            values = np.array(self._table[key].to_pylist(), dtype=np.float64)
            values = values.reshape(len(self._table), size)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name}: {key} must have {size} numbers in every frame") from error
        if not (finite := np.isfinite(values)).all():
            step, index = np.argwhere(~finite)[0]
            raise InputError(f"{self.name}: {key}[{index}] is {values[step, index]} at frame {step}")
        values.flags.writeable = False  # the moments share it
        return values

    def column(self, key: str) -> list[float]:
        return list(self.numbers(_Vector(key, 1))[:, 0].tolist())

    def picture(self, key: str, step: int) -> Image:
        name, cell = f"{self.name}: {key} at frame {step}", self._table[key][step].as_py()
        if not isinstance(cell, dict) or not isinstance(cell.get("bytes"), bytes):
            raise InputError(f"{name} has no embedded picture")
        return load_picture(cell["bytes"], name)


class _RowReader:
    """Reads episodes' rows. It keeps the last file, since in v3.0 the next episode is often in it too."""

    def __init__(self, columns: Collection[str]) -> None:
        self._columns = {"episode_index", "frame_index", *columns}
        self._path: Path | None = None
        self._table: Any = None

    def read(self, episode: _Episode) -> _Rows:
        with error_prefix(str(episode.data)):
            if episode.data != self._path:
                self._path = self._table = None
                table = _read_parquet(episode.data, self._columns.__contains__)
                if wrong := sorted(key for key in self._columns if table.column_names.count(key) != 1):
                    raise InputError(f"the column {wrong[0]!r} is missing or repeated")
                self._path, self._table = episode.data, table
            indices = np.flatnonzero(self._table["episode_index"].to_numpy() == episode.number)
            if (count := len(indices)) != episode.length:
                raise InputError(
                    f"episode {episode.number} has {count} rows, and its length is {episode.length}"
                )
        rows = _Rows(self._table.slice(indices[0], count), f"{episode.data}: episode {episode.number}")
        if indices[-1] - indices[0] >= count or rows.column("frame_index") != list(range(count)):
            raise InputError(f"{rows.name}: its rows must be together, with frame_index counting from 0")
        return rows


class _VideoReader:
    """Reads a camera's videos in order. A file stays open between episodes, so no frame is decoded twice."""

    def __init__(self, fps: float) -> None:
        self._tolerance = 0.5 / fps
        self._path: Path | None = None
        self._frames: Generator[TimedFrame, None, None] | None = None
        self._frame: TimedFrame | None = None

    def picture(self, clip: _Clip, timestamp: float) -> Image:
        seconds, frame = clip.start + timestamp, self._frame
        if seconds > clip.end + self._tolerance:
            raise InputError(f"{clip.path}: timestamp {timestamp:g} is beyond its episode's to_timestamp")
        passed = frame is None or frame.seconds > seconds + self._tolerance
        if self._frames is None or clip.path != self._path or passed:
            self.close()
            with error_prefix(str(clip.path)):
                _check_file(clip.path)
            self._path, self._frames, frame = clip.path, read_frames(clip.path, _EVERY_FRAME), None
        self._frame = None  # so that the file is opened again after a fault
        while frame is None or frame.seconds < seconds - self._tolerance:
            if (frame := next(self._frames, None)) is None:
                raise InputError(f"{clip.path}: the video ends before its frame at {seconds:.3f} s")
        self._frame = frame
        if frame.seconds > seconds + self._tolerance:
            raise InputError(f"{clip.path}: the video has no frame at {seconds:.3f} s")
        return frame.picture

    def close(self) -> None:
        if self._frames is not None:
            self._frames.close()
        self._frames = self._frame = None


class LeRobotDataset:
    """Opening reads only the folder `meta`. Another file's error is raised by an episode that needs it."""

    def __init__(self, folder: Path, every: int = 1, episodes: str | None = None) -> None:
        """`every` takes each episode's every n-th frame. A moment's actions are still those of every step.

        `episodes` chooses some, as `select_episodes` reads it.
        """
        if not isinstance(every, int) or every < 1:
            raise OptionError(f"every must be a whole number from 1, not {every!r}")
        self._every, self._meta = every, _Metadata(Path(folder))
        self._chosen = self._meta.episodes
        if episodes is not None:
            by_number = {episode.number: episode for episode in self._chosen}
            self._chosen = [by_number[number] for number in select_episodes(episodes, list(by_number))]
        self.cameras, self.action_names = tuple(self._meta.cameras), self._meta.action_names
        self.state_names = self._meta.state_names
        self.grippers = tuple(d for d, name in enumerate(self.action_names) if "gripper" in name.casefold())
        self.frames = sum(episode.length for episode in self._chosen)
        """The number of frames in the chosen episodes, whatever `every` is."""

    @property
    def identity(self) -> str:
        """A hash of the files' paths, sizes and times. Hashing the videos would take as long as a copy."""
        paths = set(self._meta.files)
        for episode in self._chosen:
            paths.update([episode.data, *(clip.path for clip in episode.clips.values())])
        digest = hashlib.sha256(repr([episode.number for episode in self._chosen]).encode())
        for path in sorted(paths):
            with suppress(OSError):  # Reading its episode raises it later.
                status = path.stat()
                facts = str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_mode
                digest.update(ascii(facts).encode())
        return f"lerobot-{self._every}-{digest.hexdigest()}"

    def moments(self) -> Iterator[Moment]:
        with closing(self.episodes()) as episodes:
            for _, moments in episodes:
                yield from moments

    def episodes(
        self, cameras: Iterable[str] | None = None
    ) -> Generator[tuple[int, Iterator[Moment]], None, None]:
        """Each episode's number and moments, with all cameras or some. One may fail, and the next be read."""
        meta = self._meta
        names = self.cameras if cameras is None else tuple(dict.fromkeys(cameras))
        if unknown := [name for name in names if name not in self.cameras]:
            raise OptionError(f"the dataset has no camera {unknown[0]!r}; it has {list(self.cameras)}")
        columns = [meta.cameras[name].key for name in names if not meta.cameras[name].video]
        columns += [vector.key for vector in (meta.state, meta.action) if vector is not None]
        return self._episodes(_RowReader([*columns, "timestamp", "task_index"]), names)

    def action_range(self) -> np.ndarray:
        """[2, size]: the least and the greatest values in the first episodes that can be read, or zeros."""
        action, ends = self._meta.action, list[np.ndarray]()
        reader = _RowReader([action.key])
        for episode in self._meta.episodes[:_RANGE_EPISODES]:
            with suppress(InputError):  # Reading that episode raises it later.
                actions = reader.read(episode).numbers(action)
                ends += [actions.min(0), actions.max(0)]
        return np.sort(ends, 0)[[0, -1]] if ends else np.zeros((2, action.size))

    def _episodes(
        self, reader: _RowReader, names: tuple[str, ...]
    ) -> Generator[tuple[int, Iterator[Moment]], None, None]:
        with ExitStack() as stack:
            videos = {name: stack.enter_context(closing(_VideoReader(self._meta.fps))) for name in names}
            for episode in self._chosen:
                yield episode.number, self._moments(episode, reader, videos)

    def _moments(
        self, episode: _Episode, reader: _RowReader, videos: dict[str, _VideoReader]
    ) -> Iterator[Moment]:
        meta, rows = self._meta, reader.read(episode)
        actions, times, tasks = rows.numbers(meta.action), rows.column("timestamp"), self._tasks(rows)
        states = np.empty((episode.length, 0)) if meta.state is None else rows.numbers(meta.state)
        if episode.clips and (np.diff(times) <= 0).any():
            raise InputError(f"{rows.name}: timestamp must rise from each frame to the next")

        def picture(name: str, step: int) -> Image:
            key, video = meta.cameras[name]
            return videos[name].picture(episode.clips[key], times[step]) if video else rows.picture(key, step)

        for step in range(0, episode.length, self._every):
            images = {name: picture(name, step) for name in videos}
            yield Moment(episode.number, step, images, tasks[step], states[step], actions[step:])
        for name in videos:  # A video that is short may have lost its start, and so be out of step.
            picture(name, episode.length - 1)

    def _tasks(self, rows: _Rows) -> list[str]:
        numbers, tasks = rows.column("task_index"), self._meta.tasks
        if unknown := set(numbers) - set(tasks):
            raise InputError(f"{rows.name}: task_index {min(unknown):g} is not among the dataset's tasks")
        return [tasks[int(number)] for number in numbers]


def _read_parquet(path: Path, wanted: Callable[[str], bool]) -> Any:
    """The wanted columns of a Parquet file."""
    require_extra("sim", "reading a LeRobot dataset", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    _check_file(path)
    try:
        # Python opens the file, so PyArrow never sees a name that it could take for an address.
        with path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
            return parquet.read(list(filter(wanted, parquet.schema_arrow.names)), use_threads=False)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"it cannot be read as Parquet, and may be truncated ({error})") from error


def _check_file(path: Path) -> None:
    try:
        if not path.is_file():
            raise InputError("the file is missing")
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from error


def _field(record: object, name: str, kind: type[T]) -> T:
    """A record's field of this type. A number may not be negative."""
    if not isinstance(record, dict) or name not in record:
        raise InputError(f"the field {name!r} is missing")
    value = record[name]
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    if type(value) is not kind or (isinstance(value, int | float) and not 0 <= value < 2**63):
        kinds = {int: "a whole number from 0", float: "a number from 0", str: "text", dict: "an object"}
        raise InputError(f"the field {name!r} must be {kinds.get(kind, 'a list')}, not {value!r:.80}")
    return value


def _read_json(path: Path) -> list[Any]:
    """The value on each line of a `.jsonl` file, or the one value of another."""
    _check_file(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"it cannot be read as UTF-8 text ({error})") from error
    lines = {f"line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    values = []
    for where, part in (lines if path.suffix == ".jsonl" else {"it": text}).items():
        try:
            values.append(json.loads(part))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not valid JSON ({error})") from error
    return values
