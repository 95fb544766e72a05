"""Reads a local robot dataset in LeRobot's format: its folder `meta`, its Parquet rows and its videos."""

import hashlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
from PIL.Image import Image

from foretell.api.errors import InputError, OptionError
from foretell.media.demonstrations import Moment, select_episodes
from foretell.media.lerobot.metadata import Episode, Metadata
from foretell.media.lerobot.readers import RowReader, Rows, VideoReader

_RANGE_EPISODES = 200


class LeRobotDataset:
    """Opening reads only the folder `meta`. Another file's error is raised by an episode that needs it."""

    def __init__(self, folder: Path, every: int = 1, episodes: str | None = None) -> None:
        """`every` takes each episode's every n-th frame. A moment's actions are still those of every step.

        `episodes` chooses some, as `select_episodes` reads it.
        """
        if not isinstance(every, int) or every < 1:
            raise OptionError(f"every must be a whole number from 1, not {every!r}")
        self._every, self._meta = every, Metadata(Path(folder))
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
        return self._episodes(RowReader([*columns, "timestamp", "task_index"]), names)

    def action_range(self) -> np.ndarray:
        """[2, size]: the least and the greatest values in the first episodes that can be read, or zeros."""
        action, ends = self._meta.action, list[np.ndarray]()
        reader = RowReader([action.key])
        for episode in self._meta.episodes[:_RANGE_EPISODES]:
            with suppress(InputError):  # Reading that episode raises it later.
                actions = reader.read(episode).numbers(action)
                ends += [actions.min(0), actions.max(0)]
        return np.sort(ends, 0)[[0, -1]] if ends else np.zeros((2, action.size))

    def _episodes(
        self, reader: RowReader, names: tuple[str, ...]
    ) -> Generator[tuple[int, Iterator[Moment]], None, None]:
        with ExitStack() as stack:
            videos = {name: stack.enter_context(closing(VideoReader(self._meta.fps))) for name in names}
            for episode in self._chosen:
                yield episode.number, self._moments(episode, reader, videos)

    def _moments(
        self, episode: Episode, reader: RowReader, videos: dict[str, VideoReader]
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

    def _tasks(self, rows: Rows) -> list[str]:
        numbers, tasks = rows.column("task_index"), self._meta.tasks
        if unknown := set(numbers) - set(tasks):
            raise InputError(f"{rows.name}: task_index {min(unknown):g} is not among the dataset's tasks")
        return [tasks[int(number)] for number in numbers]
