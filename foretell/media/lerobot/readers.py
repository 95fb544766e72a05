"""Reads an episode's Parquet rows and its videos, and checks them against the metadata."""

from collections.abc import Collection, Generator
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from foretell.api.errors import InputError
from foretell.media.lerobot.files import check_file, read_parquet
from foretell.media.lerobot.metadata import Clip, Episode, Vector
from foretell.media.picture import load_picture
from foretell.media.reader import error_prefix
from foretell.media.video import TimedFrame, read_frames

_EVERY_FRAME = 1e-6  # an interval, in seconds, at which `read_frames` skips no frame


class Rows:
    """One episode's rows, as a PyArrow table."""

    def __init__(self, table: Any, name: str) -> None:
        self._table, self.name = table, name

    def numbers(self, vector: Vector) -> np.ndarray:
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
        return list(self.numbers(Vector(key, 1))[:, 0].tolist())

    def picture(self, key: str, step: int) -> Image:
        name, cell = f"{self.name}: {key} at frame {step}", self._table[key][step].as_py()
        if not isinstance(cell, dict) or not isinstance(cell.get("bytes"), bytes):
            raise InputError(f"{name} has no embedded picture")
        return load_picture(cell["bytes"], name)


class RowReader:
    """Reads episodes' rows. It keeps the last file, since in v3.0 the next episode is often in it too."""

    def __init__(self, columns: Collection[str]) -> None:
        self._columns = {"episode_index", "frame_index", *columns}
        self._path: Path | None = None
        self._table: Any = None

    def read(self, episode: Episode) -> Rows:
        with error_prefix(str(episode.data)):
            if episode.data != self._path:
                self._path = self._table = None
                table = read_parquet(episode.data, self._columns.__contains__)
                if wrong := sorted(key for key in self._columns if table.column_names.count(key) != 1):
                    raise InputError(f"the column {wrong[0]!r} is missing or repeated")
                self._path, self._table = episode.data, table
            indices = np.flatnonzero(self._table["episode_index"].to_numpy() == episode.number)
            if (count := len(indices)) != episode.length:
                raise InputError(
                    f"episode {episode.number} has {count} rows, and its length is {episode.length}"
                )
        rows = Rows(self._table.slice(indices[0], count), f"{episode.data}: episode {episode.number}")
        if indices[-1] - indices[0] >= count or rows.column("frame_index") != list(range(count)):
            raise InputError(f"{rows.name}: its rows must be together, with frame_index counting from 0")
        return rows


class VideoReader:
    """Reads a camera's videos in order. A file stays open between episodes, so no frame is decoded twice."""

    def __init__(self, fps: float) -> None:
        self._tolerance = 0.5 / fps
        self._path: Path | None = None
        self._frames: Generator[TimedFrame, None, None] | None = None
        self._frame: TimedFrame | None = None

    def picture(self, clip: Clip, timestamp: float) -> Image:
        seconds, frame = clip.start + timestamp, self._frame
        if seconds > clip.end + self._tolerance:
            raise InputError(f"{clip.path}: timestamp {timestamp:g} is beyond its episode's to_timestamp")
        passed = frame is None or frame.seconds > seconds + self._tolerance
        if self._frames is None or clip.path != self._path or passed:
            self.close()
            with error_prefix(str(clip.path)):
                check_file(clip.path)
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
