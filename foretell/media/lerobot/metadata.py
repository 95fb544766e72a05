"""A dataset's folder `meta`, in each version of the format."""

import math
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, TypeVar

from foretell.api.control import MAX_VALUES
from foretell.api.errors import InputError
from foretell.media.lerobot.files import read_json, read_parquet
from foretell.media.reader import error_prefix

T = TypeVar("T")

VERSIONS = ("v2.0", "v2.1", "v3.0")

# The second names are those of datasets converted for openpi.
_ACTION_KEYS, _STATE_KEYS = ("action", "actions"), ("observation.state", "state")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")
_PANDAS_INDEX = "__index_level_0__"  # where v3.0 has the tasks' text, unless the index was named


class Camera(NamedTuple):
    key: str
    video: bool  # Otherwise its pictures are in the Parquet files.


class Vector(NamedTuple):
    key: str
    size: int


class Clip(NamedTuple):
    path: Path
    start: float = 0.0
    end: float = math.inf


class Episode(NamedTuple):
    number: int
    length: int
    data: Path
    clips: dict[str, Clip]  # by the camera's key


class Metadata:
    """The features, the tasks, and where each episode's rows and videos are."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._info_path = folder, folder / "meta" / "info.json"
        self.files = [self._info_path]
        """The files that were read."""
        with error_prefix(str(self._info_path)):
            self._info = info = read_json(self._info_path)[0]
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
        self.cameras: dict[str, Camera] = {}
        for key, feature in features.items():
            with error_prefix(f"feature {key!r}"):
                dtype = _field(feature, "dtype", str)
                if dtype in ("image", "video") and not _is_depth(feature):
                    name = key.removeprefix("observation.images.").removeprefix("observation.")
                    if name in self.cameras:
                        raise InputError(f"it and {self.cameras[name].key!r} are both the camera {name!r}")
                    self.cameras[name] = Camera(key, dtype == "video")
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
                return read_json(path)
            return list(read_parquet(path, lambda name: not name.startswith("stats/")).to_pylist())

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

    def _episodes(self) -> list[Episode]:
        source = self._folder / "meta" / ("episodes" if self._v3 else "episodes.jsonl")
        episodes: dict[int, Episode] = {}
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

    def _episode(self, record: Any, source: Path) -> Episode:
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
                key: Clip(self._path("video_path", video_key=key, **video_fields[key]), *spans[key])
                for key in video_fields
            }
            return Episode(number, length, self._path("data_path", **data_fields), clips)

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


def _vector(features: dict[str, Any], keys: tuple[str, ...]) -> Vector | None:
    key = next((key for key in keys if key in features), None)
    if key is None:
        return None
    with error_prefix(f"feature {key!r}"):
        match shape := _field(features[key], "shape", list):
            case [int(size)] if 1 <= size <= MAX_VALUES:
                return Vector(key, size)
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
