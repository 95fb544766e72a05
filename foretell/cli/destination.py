"""What `-o` and `--format` mean together: standard output, one input's file, or a folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from foretell.api.errors import OptionError
from foretell.cli.files import STDIO, is_folder
from foretell.cli.folders import MEDIA
from foretell.cli.results import SUFFIXES, Format
from foretell.media.output import check_writable

SUBTITLES: frozenset[Format] = frozenset({"srt", "vtt"})


class Destination:
    def __init__(self, name: str, formats: Sequence[Format], *, several: bool) -> None:
        """`several` says whether there may be more than one result. Raises if they cannot all go there."""
        self._path, formats = Path(name), tuple(dict.fromkeys(formats))
        self._named = next((kind for kind, end in SUFFIXES.items() if name.lower().endswith(end)), None)
        self.is_standard_output = name == STDIO
        if self.is_standard_output or is_folder(name) or name.endswith(("/", os.sep)):
            self.is_file = False
        else:  # A new name with no suffix is a folder's.
            one = not several and len(formats) < 2
            self.is_file = os.path.lexists(name) or bool(self._named or (one and self._path.suffix))
        self.formats: tuple[Format, ...] = formats or ((self.is_file and self._named) or "text",)

        if not name:
            raise OptionError("-o needs the name of a file or a folder")
        if self.is_standard_output and len(formats) > 1:
            raise OptionError("several formats need a file each: give a folder with -o")
        if self.is_standard_output and several and self.formats[0] in SUBTITLES:
            raise OptionError(
                f"--format {formats[0]} prints one input, since subtitles cannot be joined:"
                " give a folder with -o"
            )
        if self.is_file and several:
            raise OptionError(f"-o {name} names a file, which holds one input's result: give a folder")
        if self.is_file and self._path.suffix.lower() in MEDIA:
            raise OptionError(f"-o {name} is named like a recording or a picture, and the result is text")
        if self.is_file and self._named not in self.formats and (self._named or len(formats) > 1):
            raise OptionError(f"-o {name} does not fit --format {','.join(formats)}")

    def path(self, stem: Path, kind: Format) -> Path:
        """The file for one format of a result. Beside a named file, the others differ only in suffix."""
        if not self.is_file:
            return self._path / f"{stem}{SUFFIXES[kind]}"
        return self._path if self._named in (None, kind) else self._path.with_suffix(SUFFIXES[kind])

    def prepare(self) -> None:
        """Make the folder. Raises `OptionError` if results cannot be written there."""
        folder = self._path.parent if self.is_file else self._path
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(f"cannot write {self._path}: {error.strerror}") from error
        if self.is_file:
            check_writable(self._path)
        elif not os.access(folder, os.W_OK):
            raise OptionError(f"cannot write {self._path}: Permission denied")
