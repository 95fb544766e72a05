"""`foretell describe`."""

import contextlib
import io
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import foretell
from foretell import Answer, Delta, DescribeOptions, Frame, Message, Question, Refused, VideoInput
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.events import add_seconds
from foretell.api.modalities import VLM
from foretell.api.options import MAX_PROMPT_CHARACTERS
from foretell.api.schema import REQUIRED, Option, option
from foretell.api.structure import schema_text
from foretell.api.vision import ANSWER_FORMS, DEFAULT_PROMPT
from foretell.cli import files, terminal
from foretell.cli.answers import Timeline, answer_fields, cut_short
from foretell.cli.batch import BatchCommand, Task
from foretell.cli.destination import SUBTITLES
from foretell.cli.folders import PICTURES, VIDEO
from foretell.cli.output import Output
from foretell.cli.results import Format
from foretell.media.picture import MAX_FILE_BYTES, load_picture
from foretell.media.reader import open_path, read_chunks
from foretell.media.video import is_video, read_frames

_CAPTION_PROMPT = "Describe this image in one sentence."
_FIRST_FRAME_SECONDS = 0.001  # an interval so short that the first frame comes at once
_FILE_OPTIONS = ("schema", "grammar")  # On the command line, these name a file.
_MAX_OPTION_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class DescribeCommand(BatchCommand["foretell.Describer"]):
    modality = VLM

    inputs: tuple[str, ...] = option(
        REQUIRED, "Pictures or videos, or folders of them; - is standard input.", flag="FILE", is_path=True
    )
    prompt: str = option(
        DEFAULT_PROMPT,
        f"The question. For video, the default is `{_CAPTION_PROMPT}`, and each caption ends at a full stop.",
        max_length=MAX_PROMPT_CHARACTERS,
    )
    together: bool = option(False, "Ask once, about all the pictures.")
    every: float = option(2.0, "The time between a video's captions.", gt=0, metavar="SECONDS")
    options: DescribeOptions
    option_files: tuple[str, ...] = ()

    @classmethod
    def flags(cls) -> dict[str, Option]:
        flags = super().flags()
        return flags | {name: replace(flags[name], is_path=True) for name in _FILE_OPTIONS}

    @classmethod
    def from_flags(cls, given: dict[str, Any]) -> Self:
        paths = {name: given[name] for name in _FILE_OPTIONS if name in given}
        command = super().from_flags(given | {name: _read_option(name, path) for name, path in paths.items()})
        return replace(command, option_files=tuple(paths.values()))

    @property
    def _several(self) -> bool:
        return super()._several and not self.together

    @property
    def _needs_video(self) -> bool:
        return SUBTITLES.issuperset(self.destination.formats)

    def run(self) -> int:
        if self.together:
            return self.run_tasks(
                [self.find_in_folders("pictures", PICTURES, lambda name: load_picture(Path(name)))],
                self.option_files,
            )
        what, suffixes = ("videos", VIDEO) if self._needs_video else ("pictures or videos", PICTURES | VIDEO)
        # With a server, no model is waiting to be loaded, and the server checks each input itself.
        return self.run_tasks(
            [[each] for each in self.find_in_folders(what, suffixes, self.probe)],
            self.option_files,
            probe=not self.server,
        )

    def probe(self, name: str) -> None:
        self._probe(name, _read(name))

    def formats_of(self, name: str) -> Sequence[Format]:
        """A picture gets those that are not subtitles, if there are any."""
        formats = self.destination.formats
        others = [kind for kind in formats if kind not in SUBTITLES]
        mixed = 0 < len(others) < len(formats)
        return others if mixed and files.can_reopen(name) and not is_video(name) else formats

    def process(self, task: Task) -> int:
        """Answer one question, about a video or one or more pictures."""
        names, output = task.names, Output(task.to, task.label)
        output.fields = {"file": names[0]} if len(names) == 1 else {"files": names}
        with output.closed_on_interrupt():
            if task.error is not None:
                output.close(task.error)
                return 1
            try:
                started = time.perf_counter()
                sources = [_read(name) for name in names]
                videos = [name for name, source in zip(names, sources, strict=True) if is_video(source)]
                open_seconds = time.perf_counter() - started
                if videos and len(sources) > 1:
                    raise InputError(f"{videos[0]}: it is a video, and --together takes pictures")
                if not (self.server or task.probed) or self._needs_video:
                    for name, source in zip(names, sources, strict=True):
                        self._probe(name, source)
            except InputError as error:
                return output.fail(names, error)
            _ = self.engine  # A model that cannot load ends the command, and not just this input.
            try:
                if videos:
                    self._caption(sources[0], output, open_seconds)
                else:
                    self._answer(sources, output, open_seconds)
                output.close()
            except ForetellError as error:
                return output.fail(names, error)
            return 0

    def _probe(self, name: str, source: Path | bytes) -> None:
        """Decode a picture, or a video's first frame, so that a bad one is refused before the model loads."""
        if is_video(source):
            with contextlib.closing(read_frames(source, _FIRST_FRAME_SECONDS)) as frames:
                next(frames, None)
            return
        load_picture(source, name)
        if self._needs_video:
            raise InputError(f"it is a picture, and --format {self.destination.formats[0]} needs a video")

    def _answer(self, pictures: list[Path | bytes], output: Output, open_seconds: float) -> None:
        with self.engine.chat([Message.about(pictures, self.prompt)], self.options) as events:
            for event in events:
                if isinstance(event, Delta):
                    output.fields["text"] = output.fields.get("text", "") + event.text
                    output.write_text(event.text)
                elif isinstance(event, Answer):
                    stats = asdict(add_seconds(event, open_seconds).stats)
                    output.fields |= answer_fields(event) | {"finish": event.finish, "stats": stats}
                    output.write_text("" if event.text.endswith("\n") else "\n")  # even if it is empty
                    _warn(output, cut_short(event))

    def _caption(self, video: Path | bytes, output: Output, open_seconds: float) -> None:
        # Small models run on when asked for one sentence, so a caption that nothing else limits is cut.
        one_sentence = not self.given.keys() & {"prompt", "max_tokens", "stop", *ANSWER_FORMS}
        options = replace(self.options, max_tokens=64, stop=(". ", ".\n")) if one_sentence else self.options
        pending: dict[float, tuple[float, float]] = {}  # by a frame's time: its end, and its decoding time
        timeline = Timeline(output, self.subtitles, exact=bool(self.given.keys() & ANSWER_FORMS))

        def inputs() -> Iterator[VideoInput]:
            yield Question(self.given.get("prompt", _CAPTION_PROMPT), repeat=True)
            started = time.perf_counter() - open_seconds
            with contextlib.closing(read_frames(video, self.every)) as frames:
                for frame in frames:
                    pending[frame.seconds] = frame.end, time.perf_counter() - started
                    yield Frame(frame.picture, frame.seconds)
                    started = time.perf_counter()

        with self.engine.watch(inputs(), options, live=False) as events, timeline.flushed():
            for event in events:
                if isinstance(event, Refused):
                    raise InputError(f"at {event.time:g} s: {event.error}")
                if isinstance(event, Answer):
                    end, decode_seconds = pending.pop(event.time)
                    if one_sentence and event.finish == "stop":
                        event = replace(event, text=event.text + ".")
                    timeline.add(add_seconds(event, decode_seconds), end)
                    if not one_sentence and (problem := cut_short(event)):
                        _warn(output, f"at {event.time:g} s, {problem}")


def _warn(output: Output, problem: str) -> None:
    if problem:
        name = output.fields.get("file") or ", ".join(output.fields["files"])
        terminal.say(terminal.plain(f"warning: {name}: {problem}"))


def _read(name: str) -> Path | bytes:
    """A file's path, or all of a pipe's bytes, since telling a picture from a video takes a second read."""
    if os.path.isfile(name):  # noqa: PTH113 (`Path.is_file` raises for a name that is too long)
        return Path(name)
    content = io.BytesIO()
    with files.standard_input() if name == files.STDIO else open_path(name) as file:
        for chunk in read_chunks(file):
            content.write(chunk)
            if content.tell() > MAX_FILE_BYTES:
                raise InputError(f"{name}: a pipe may bring at most {MAX_FILE_BYTES >> 20} MiB; give a file")
    return content.getvalue()


def _read_option(name: str, path: str) -> str:
    """The text of a schema's or a grammar's file."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_OPTION_BYTES + 1)
        if len(data) > _MAX_OPTION_BYTES:
            raise OptionError(f"{path} is too large to be a {name}")
        return schema_text(data, path) if name == "schema" else data.decode("utf-8-sig")
    except OSError as error:
        raise OptionError(f"--{name} takes a file, and cannot read {path:.200}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8; save the file as UTF-8") from None
