"""Results on standard output, in each `--format`. They stay valid however the command ends."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from foretell.api import interrupt
from foretell.api.errors import ForetellError, OptionError
from foretell.api.events import Segment
from foretell.cli.files import report_failure
from foretell.cli.terminal import escape_json, plain
from foretell.media.subtitles import SubtitleWriter

Format = Literal["text", "json", "srt", "vtt"]
ReportFormat = Literal["text", "json"]

_INTERRUPTED = "interrupted"


@interrupt.deferred()
def write(text: str) -> None:
    print(text, end="", flush=True)


def json_line(fields: Mapping[str, object]) -> str:
    return escape_json(json.dumps(fields, ensure_ascii=False)) + "\n"


class Output:
    """One input's result. Text and subtitles are printed as they come, and `fields` as JSON by `close`.

    Ctrl-C is deferred in each method, so that it never comes between a change of state and its write.
    """

    def __init__(self, format: Format, label: str | None = None, *, tag_channels: bool = False) -> None:
        """Each line of text starts with `label`, as grep's do with a file's name."""
        self.format = format
        self.fields: dict[str, Any] = {}
        self._prefix = "" if label is None else plain(f"{label}: ")
        self._subtitles = SubtitleWriter("vtt" if format == "vtt" else "srt", tag_channels=tag_channels)
        self._header = self._subtitles.header()  # It waits for a cue, so an input that fails prints nothing.
        self._mid_line = self._closed = False

    def closed_on_interrupt(self) -> contextlib.AbstractContextManager[None]:
        return interrupt.finishing(lambda: self.close(_INTERRUPTED))

    @interrupt.deferred()
    def write_text(self, text: str) -> None:
        """In the text format, print whole lines or a part of one."""
        for part in re.findall(r"[^\n]+|\n", text) if self.format == "text" else ():
            write(("" if self._mid_line else self._prefix) + (part if part == "\n" else plain(part)))
            self._mid_line = part != "\n"

    @interrupt.deferred()
    def write_cues(self, segments: Iterable[Segment]) -> None:
        """In a subtitle format, print a cue for each segment."""
        if self.format in ("srt", "vtt"):
            header, self._header = self._header, ""
            write(header + "".join(map(self._subtitles.cue, segments)))

    @interrupt.deferred()
    def close(self, error: str | None = None) -> None:
        """End the result. Only the first call does anything."""
        if self._closed:
            return
        self._closed = True
        if self.format == "json":
            write(self._json_ending({} if error is None else {"error": error}))
        elif self._mid_line:
            self.write_text("\n")
        elif error in (None, _INTERRUPTED):
            self.write_cues(())

    def fail(self, names: Sequence[str], error: ForetellError) -> int:
        """End the result of these inputs with an error, report it, and return the exit status."""
        if not isinstance(error, OptionError):  # First, as standard error may be the same terminal, mid-line.
            self.close(str(error))
        report_failure(next((name for name in names if f"{name}:" in str(error)), ", ".join(names)), error)
        return 1

    def _json_ending(self, error: dict[str, str]) -> str:
        return json_line(self.fields | error)
