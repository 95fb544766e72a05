"""The files that `-o` writes. Each is whole or absent, and only what can be made again is replaced."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal

from foretell.api.errors import ForetellError, OptionError
from foretell.cli import terminal
from foretell.cli.folders import Input
from foretell.media.output import write_atomically

Format = Literal["text", "json", "srt", "vtt"]
SUFFIXES: dict[Format, str] = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}


@dataclass(frozen=True)
class Origin:
    """What a result is made from."""

    task: str
    """The modality's title. A video's transcript and its description would have the same name."""
    inputs: list[str]
    versions: list[str]
    """Each input's size and time of change. Empty for a pipe or the microphone, which are read once."""
    settings: str = ""
    """A digest of the options that shape it."""
    content: str = ""
    """A digest of the result as it was written, which shows whether it has been edited since."""

    @classmethod
    def of(cls, task: str, inputs: Sequence[Input]) -> "Origin":
        names = [each.name for each in inputs]
        if any(each.stream for each in inputs):
            return cls(task, names, [])
        return cls(task, [os.path.realpath(name) for name in names], [_version(Path(name)) for name in names])

    def same_work(self, earlier: "Origin") -> bool:
        """Whether the task and the inputs are the same, even if those have been moved."""
        moved = self.versions == earlier.versions and not any(map(os.path.exists, earlier.inputs))
        return self.task == earlier.task and (self.inputs == earlier.inputs or moved)


class History:
    """The origin of each result that has been written, in a log for each folder.

    The logs are kept with the user's state, so that an output folder holds only results. Without them,
    nothing that exists is replaced.
    """

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, Origin]] = {}

    def get(self, path: Path) -> Origin | None:
        if (log := self._log(path)) not in self._folders:
            origins = self._folders[log] = {}
            with contextlib.suppress(OSError):
                for line in log.read_bytes().splitlines():
                    with contextlib.suppress(ValueError, TypeError):  # A crash may have cut it short.
                        name, fields = json.loads(line)
                        origins[name] = Origin(**fields)
        return self._folders[log].get(path.name)

    def add(self, path: Path, origin: Origin) -> None:
        with contextlib.suppress(OSError):
            (log := self._log(path)).parent.mkdir(0o700, parents=True, exist_ok=True)
            with log.open("a") as file:
                file.write("\n" + json.dumps([path.name, asdict(origin)]))

    def _log(self, path: Path) -> Path:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        return Path(state, "foretell", "results", digest(os.fsencode(os.path.realpath(path.parent))))


class ResultFile:
    """One format of one input's result. It grows in `talk.srt.partial`, and is `talk.srt` only once whole."""

    def __init__(self, path: Path, origin: Origin, history: History) -> None:
        self.path, self._origin, self._history = path, origin, history
        self.partial = Path(f"{path}.partial")
        self._version = _version(path)
        self._content = bytearray()
        self._journal: BinaryIO | None = None
        self.committed = False

    def is_due(self, *, named: bool) -> bool:
        """Whether it is to be written, without `--overwrite`. Raises if some other file is in its place.

        A file that the user `named` is expected to hold this input's result, whatever it held before.
        """
        earlier, origin = self._history.get(self.path), self._origin
        if not (self._version and all(origin.versions)):  # An input that is missing is reported in its turn.
            return True
        try:
            content = self.path.read_bytes()
        except OSError as error:
            raise ForetellError(f"cannot read {self.path}: {error.strerror}") from error
        unedited = earlier is not None and earlier.content == digest(content)
        if not (content or unedited):
            return True
        if not origin.versions or (earlier is None and named):
            raise ForetellError(f"{self.path} exists already; --overwrite replaces it")
        if earlier is None:
            return False
        if not origin.same_work(earlier):
            if named and unedited and earlier.versions:
                return True
            source = f"{earlier.task} for {', '.join(earlier.inputs)}"
            raise ForetellError(f"{self.path} holds the result of {source}; --overwrite replaces it")
        if (earlier.versions, earlier.settings) == (origin.versions, origin.settings):
            return False
        cause = "the options have" if earlier.versions == origin.versions else "its input has"
        if unedited:
            terminal.say(terminal.plain(f"{self.path} will be made again, since {cause} changed"))
        else:
            terminal.say(
                terminal.plain(f"warning: {self.path} has been edited, so it is kept, though {cause} changed")
            )
        return unedited

    def write(self, text: str) -> None:
        self._content += (data := text.encode())
        with contextlib.suppress(OSError):  # `commit` reports a folder that cannot be written.
            if data and data == self._content and (self._version or not self.path.exists()):  # not a device
                self._journal = self._open_journal()
            if self._journal is not None:
                self._journal.write(data)

    def _open_journal(self) -> BinaryIO:
        """An earlier run's unfinished result is replaced, unless its input cannot be read again."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self._origin.versions:
            self.partial.unlink(missing_ok=True)
        else:
            names = (Path(f"{self.path}.{n}.partial") for n in itertools.count(1))
            self.partial = next(name for name in names if not os.path.lexists(name))
        return self.partial.open("xb", buffering=0)

    def commit(self) -> None:
        if _version(self.path) != self._version:
            raise ForetellError(f"{self.path} was changed during this run, so it is kept")
        try:
            write_atomically(self.path, bytes(self._content))
        except OptionError as error:  # The other inputs' results may still be written.
            raise ForetellError(str(error)) from error
        if _version(self.path):
            self._history.add(self.path, replace(self._origin, content=digest(self._content)))
        self.committed = True
        self.close(keep=False)

    def close(self, *, keep: bool) -> None:
        """Stop writing, and remove the unfinished result or say where it is."""
        journal, self._journal = self._journal, None
        if journal is not None:
            journal.close()
            if keep:
                terminal.say(terminal.plain(f"This run's output is in {self.partial}"))
            else:
                self.partial.unlink(missing_ok=True)


ResultFiles = Mapping[Format, ResultFile]


def digest(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _version(path: Path) -> str:
    """A file's size and time of change. Empty if there is no such file, or it is a device or a pipe."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            return f"{(status := path.stat()).st_size} {status.st_mtime_ns}"
    return ""
