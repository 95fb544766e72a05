"""The folder `meta`: a dataset's tasks, and where each episode's rows and videos are, in each version."""

import math
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from foretell.api.errors import InputError
from foretell.media.lerobot.features import read_features
from foretell.media.lerobot.files import field, read_json, read_json_lines, read_table
from foretell.media.reader import naming

VERSIONS = ("v2.0", "v2.1", "v3.0")

_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")
_PANDAS_INDEX = "__index_level_0__"  # where v3.0 has the tasks' text, unless the index was named


class Clip(NamedTuple):
    path: Path
    start: float = 0.0
    end: float = math.inf


class Episode(NamedTuple):
    number: int
    length: int
    data: Path
    clips: dict[str, Clip]
    """By feature."""


class Layout:
    def __init__(self, folder: Path) -> None:
        self._folder, self._info_path = folder, folder / "meta" / "info.json"
        self.files = [self._info_path]
        """Those that were read."""
        with naming(str(self._info_path)):
            self._info = info = read_json(self._info_path)
            if (version := field(info, "codebase_version", str)) not in VERSIONS:
                raise InputError(f"codebase_version is {version!r:.80}, and must be {' or '.join(VERSIONS)}")
            self._packed = version == "v3.0"
            self.features = read_features(field(info, "features", dict))
            self.rate = field(info, "fps", float)
            self._chunk = 1 if self._packed else field(info, "chunks_size", int)
            if not (self.rate and self._chunk):
                raise InputError("fps and chunks_size must be above 0")
        self._videos = [camera.key for camera in self.features.cameras.values() if camera.video]
        self.tasks = self._tasks()
        self.episodes = self._episodes()

    def _records(self, path: Path) -> list[Any]:
        self.files.append(path)
        with naming(str(path)):
            if path.suffix == ".jsonl":
                return read_json_lines(path)
            return list(read_table(path, lambda name: not name.startswith("stats/")).to_pylist())

    def _tasks(self) -> dict[int, str]:
        path = self._folder / "meta" / ("tasks.parquet" if self._packed else "tasks.jsonl")
        records, tasks = self._records(path), dict[int, str]()
        with naming(str(path)):
            for record in records:
                if (number := field(record, "task_index", int)) in tasks:
                    raise InputError(f"task_index {number} is listed twice")
                unnamed = "task" not in record and _PANDAS_INDEX in record
                tasks[number] = field(record, _PANDAS_INDEX if unnamed else "task", str)
        return tasks

    def _episodes(self) -> list[Episode]:
        source = self._folder / "meta" / ("episodes" if self._packed else "episodes.jsonl")
        episodes: dict[int, Episode] = {}
        for path in sorted(source.glob("*/*.parquet")) if self._packed else [source]:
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
        with naming(str(source)):
            number, length = field(record, "episode_index", int), field(record, "length", int)
            if not length:
                raise InputError(f"episode {number} has length 0")
            place = self._place(record, "data")
            places = {key: self._place(record, f"videos/{key}") for key in self._videos}
            ends = ("from", "to") if self._packed else ()
            spans = {
                key: [field(record, f"videos/{key}/{end}_timestamp", float) for end in ends] for key in places
            }
        with naming(str(self._info_path)):
            clips = {
                key: Clip(self._path("video_path", video_key=key, **places[key]), *spans[key])
                for key in places
            }
            return Episode(number, length, self._path("data_path", **place), clips)

    def _place(self, record: Any, prefix: str) -> dict[str, int]:
        if self._packed:
            return {name: field(record, f"{prefix}/{name}", int) for name in ("chunk_index", "file_index")}
        number = record["episode_index"]
        return {"episode_index": number, "episode_chunk": number // self._chunk}

    def _path(self, name: str, **values: int | str) -> Path:
        """Not by `str.format`, with which a template could read attributes or fill the memory."""
        template = field(self._info, name, str)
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
