"""A LeRobot dataset as demonstrations."""

import hashlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
from PIL.Image import Image

from foretell.api.errors import InputError, OptionError
from foretell.media.demonstrations import Moment
from foretell.media.lerobot.footage import Footage
from foretell.media.lerobot.layout import Episode, Layout
from foretell.media.lerobot.rows import RowReader, Rows

_RANGE_EPISODES = 200


class LeRobotDataset:
    """Opening reads the folder `meta` alone. Another file's fault is raised by an episode that needs it."""

    def __init__(self, folder: Path, every: int = 1) -> None:
        """`every` takes each episode's every n-th frame. A moment's actions are still those of every step."""
        if not isinstance(every, int) or every < 1:
            raise OptionError(f"every must be a whole number from 1, not {every!r}")
        self._every, self._layout = every, Layout(Path(folder))
        self._features = features = self._layout.features
        self.cameras = tuple(features.cameras)
        self.action_names = features.action_names
        self.grippers = tuple(d for d, name in enumerate(self.action_names) if "gripper" in name.casefold())
        self.frames = sum(episode.length for episode in self._layout.episodes)
        """In all, whatever `every` is."""

    @property
    def identity(self) -> str:
        """From the files' paths, sizes and times, since hashing the videos would take as long as a copy."""
        paths = set(self._layout.files)
        for episode in self._layout.episodes:
            paths.update([episode.data, *(clip.path for clip in episode.clips.values())])
        digest = hashlib.sha256()
        for path in sorted(paths):
            try:
                status = path.stat()
            except OSError as error:
                raise InputError(f"{path}: it cannot be read: {error.strerror}") from error
            digest.update(ascii((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
        return f"lerobot-{self._every}-{digest.hexdigest()}"

    def moments(self) -> Iterator[Moment]:
        with closing(self.episodes()) as episodes:
            for _, moments in episodes:
                yield from moments

    def episodes(
        self, cameras: Iterable[str] | None = None
    ) -> Generator[tuple[int, Iterator[Moment]], None, None]:
        """Each episode's number and moments, with all cameras or some. One may fail, and the next be read."""
        features = self._features
        names = self.cameras if cameras is None else tuple(dict.fromkeys(cameras))
        if unknown := [name for name in names if name not in self.cameras]:
            raise OptionError(f"the dataset has no camera {unknown[0]!r}; it has {list(self.cameras)}")
        columns = [features.cameras[name].key for name in names if not features.cameras[name].video]
        columns += [vector.key for vector in (features.state, features.action) if vector is not None]
        return self._episodes(RowReader([*columns, "timestamp", "task_index"]), names)

    def action_range(self) -> np.ndarray:
        """[2, size]: the least and the greatest values in the first episodes that can be read, or zeros."""
        action, ends = self._features.action, list[np.ndarray]()
        reader = RowReader([action.key])
        for episode in self._layout.episodes[:_RANGE_EPISODES]:
            with suppress(InputError):  # Its moments raise it.
                actions = reader.read(episode).numbers(action)
                ends += [actions.min(0), actions.max(0)]
        return np.sort(ends, 0)[[0, -1]] if ends else np.zeros((2, action.size))

    def _episodes(
        self, reader: RowReader, names: tuple[str, ...]
    ) -> Generator[tuple[int, Iterator[Moment]], None, None]:
        with ExitStack() as stack:
            footage = {name: stack.enter_context(closing(Footage(self._layout.rate))) for name in names}
            for episode in self._layout.episodes:
                yield episode.number, self._moments(episode, reader, footage)

    def _moments(self, episode: Episode, reader: RowReader, footage: dict[str, Footage]) -> Iterator[Moment]:
        features, rows = self._features, reader.read(episode)
        actions, times, tasks = rows.numbers(features.action), rows.column("timestamp"), self._tasks(rows)
        states = np.empty((episode.length, 0)) if features.state is None else rows.numbers(features.state)
        if episode.clips and (np.diff(times) <= 0).any():
            raise InputError(f"{rows.name}: timestamp must rise from each frame to the next")

        def picture(name: str, step: int) -> Image:
            key, video = features.cameras[name]
            return (
                footage[name].picture(episode.clips[key], times[step]) if video else rows.picture(key, step)
            )

        for step in range(0, episode.length, self._every):
            images = {name: picture(name, step) for name in footage}
            yield Moment(episode.number, step, images, tasks[step], states[step], actions[step:])
        for name in footage:  # A video that is short may have lost its start, and so be out of step.
            picture(name, episode.length - 1)

    def _tasks(self, rows: Rows) -> list[str]:
        numbers, tasks = rows.column("task_index"), self._layout.tasks
        if unknown := set(numbers) - set(tasks):
            raise InputError(f"{rows.name}: task_index {min(unknown):g} is not among the dataset's tasks")
        return [tasks[int(number)] for number in numbers]
