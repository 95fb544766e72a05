"""An episode's rows in the Parquet files."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL.Image import Image

from foretell.api.errors import InputError
from foretell.media.lerobot.features import Vector
from foretell.media.lerobot.files import Table, read_table
from foretell.media.lerobot.layout import Episode
from foretell.media.picture import load_picture
from foretell.media.reader import naming


class Rows:
    def __init__(self, table: Table, name: str) -> None:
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
            step, place = np.argwhere(~finite)[0]
            raise InputError(f"{self.name}: {key}[{place}] is {values[step, place]} at frame {step}")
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
    """Keeps the last file, since in v3.0 the next episode is likely to be in it too."""

    def __init__(self, columns: Collection[str]) -> None:
        self._columns = {"episode_index", "frame_index", *columns}
        self._path: Path | None = None
        self._table: Table = None

    def read(self, episode: Episode) -> Rows:
        with naming(str(episode.data)):
            if episode.data != self._path:
                self._path = self._table = None
                table = read_table(episode.data, self._columns.__contains__)
                if wrong := sorted(key for key in self._columns if table.column_names.count(key) != 1):
                    raise InputError(f"the column {wrong[0]!r} is missing or repeated")
                self._path, self._table = episode.data, table
            places = np.flatnonzero(self._table["episode_index"].to_numpy() == episode.number)
            if (count := len(places)) != episode.length:
                raise InputError(
                    f"episode {episode.number} has {count} rows, and its length is {episode.length}"
                )
        rows = Rows(self._table.slice(places[0], count), f"{episode.data}: episode {episode.number}")
        if places[-1] - places[0] >= count or rows.column("frame_index") != list(range(count)):
            raise InputError(f"{rows.name}: its rows must be together, with frame_index counting from 0")
        return rows
