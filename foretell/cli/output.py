"""Results in each `--format`, on standard output or in files. They stay valid however the command ends."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from foretell.api import interrupt
from foretell.api.errors import ForetellError, OptionError
from foretell.cli.files import report_failure
from foretell.cli.results import Format, ResultFiles
from foretell.cli.terminal import escape_json, plain
from foretell.media.cues import Cue
from foretell.media.subtitles import SubtitleWriter

ReportFormat = Literal["text", "json"]

_INTERRUPTED = "interrupted"


@interrupt.deferred()
def write(text: str) -> None:
    print(text, end="", flush=True)


def json_line(fields: Mapping[str, object]) -> str:
    return escape_json(json.dumps(fields, ensure_ascii=False)) + "\n"


class Output:
    """One input's result. Text and subtitles are written as they come, and `fields` as JSON by `close`.

    Ctrl-C is deferred in each method, so that it never comes between a change of state and its write.
    """

    def __init__(
        self, to: Format | ResultFiles, label: str | None = None, *, tag_channels: bool = False
    ) -> None:
        """`to` is standard output's format, or a file for each format. Lines of text start with `label`."""
        self._files: ResultFiles = {} if isinstance(to, str) else to
        self.formats = [to] if isinstance(to, str) else list(to)
        self.fields: dict[str, Any] = {}
        self._prefix = "" if label is None else plain(f"{label}: ")
        self._subtitles: dict[Format, SubtitleWriter] = {
            kind: SubtitleWriter(kind, tag_channels=tag_channels)
            for kind in self.formats
            if kind == "srt" or kind == "vtt"
        }
        # A header waits for a cue, so that an input that fails prints nothing.
        self._headers = {kind: writer.header() for kind, writer in self._subtitles.items()}
        self._has_text = self._mid_line = self._closed = False

    def closed_on_interrupt(self) -> contextlib.AbstractContextManager[None]:
        return interrupt.finishing(lambda: self.close(_INTERRUPTED))

    @interrupt.deferred()
    def write_text(self, text: str) -> None:
        """In the text format, write whole lines or a part of one."""
        self._has_text = True
        for part in re.findall(r"[^\n]+|\n", text):
            self._write(
                "text", ("" if self._mid_line else self._prefix) + (part if part == "\n" else plain(part))
            )
            self._mid_line = part != "\n"

    @interrupt.deferred()
    def write_cues(self, cues: Sequence[Cue]) -> None:
        for kind, writer in self._subtitles.items():
            self._write(kind, self._headers.pop(kind, "") + "".join(map(writer.cue, cues)))

    def _write(self, kind: Format, text: str) -> None:
        if kind in self._files:
            self._files[kind].write(text)
        elif kind in self.formats:
            write(text)

    @interrupt.deferred()
    def close(self, error: str | None = None) -> None:
        """End the result. Only the first call does anything. Raises if a file cannot be written."""
        closed, self._closed = self._closed, True
        if closed or (self._files and error is not None and not self._has_text):
            return
        try:
            if "json" in self.formats:
                self._write("json", self._json_ending({} if error is None else {"error": error}))
            if self._mid_line:
                self.write_text("\n")
            if error in (None, _INTERRUPTED):
                self.write_cues(())
            for file in self._files.values() if error is None else ():
                file.commit()
        finally:
            for file in self._files.values():
                file.close(keep=True)

    def fail(self, names: Sequence[str], error: ForetellError) -> int:
        """End the result of these inputs with an error, report it, and return the exit status."""
        if not isinstance(error, OptionError):  # First, as standard error may be the same terminal, mid-line.
            self.close(str(error))
        report_failure(next((name for name in names if f"{name}:" in str(error)), ", ".join(names)), error)
        return 1

    def _json_ending(self, error: dict[str, str]) -> str:
        return json_line(self.fields | error)
