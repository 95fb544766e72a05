"""`foretell describe`."""

import contextlib
import dataclasses
import io
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import foretell
from foretell.api import interrupt
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.events import add_seconds
from foretell.api.options import ModelOptions
from foretell.api.vision import (
    DEFAULT_PROMPT,
    Answer,
    Delta,
    DescribeOptions,
    Frame,
    Message,
    Question,
    Refused,
    VideoInput,
)
from foretell.cli import answers, batch, files
from foretell.cli.output import Format
from foretell.media.picture import MAX_FILE_BYTES, load_picture
from foretell.media.reader import open_path, read_chunks
from foretell.media.video import is_video, read_frames

if TYPE_CHECKING:
    from foretell import Client, Describer

CAPTION_PROMPT = "Describe this image in one sentence."
CAPTION_TOKENS = 64
SENTENCE_ENDS = (". ", ".\n")

_FIRST_FRAME_SECONDS = 0.001  # an interval so short that the first frame comes at once


@dataclass(frozen=True, kw_only=True)
class Job:
    files: tuple[str, ...]
    together: bool
    prompt: str | None
    """None leaves it to the kind of input, as it does for `max_tokens`."""
    max_tokens: int | None
    options: DescribeOptions
    every: float
    output_format: Format

    def __post_init__(self) -> None:
        batch.check(self.files, self.output_format)
        if not 0 < self.every < math.inf:
            raise OptionError(f"--every must be a positive number of seconds, not {self.every}")
        try:
            Question(self.request(video=False)[0])
        except InputError as error:
            raise OptionError(str(error)) from None

    @property
    def one_sentence(self) -> bool:
        """Small models run on when asked for one sentence, so a caption that nothing else limits is cut."""
        return self.prompt is None and self.max_tokens is None and not self.options.stop

    def request(self, *, video: bool) -> tuple[str, DescribeOptions]:
        """The prompt and the options. Unless told otherwise, a video gets captions as short as subtitles."""
        prompt, options = DEFAULT_PROMPT if self.prompt is None else self.prompt, self.options
        if video and self.prompt is None:
            prompt = CAPTION_PROMPT
        if video and self.one_sentence:
            options = dataclasses.replace(options, max_tokens=CAPTION_TOKENS, stop=SENTENCE_ENDS)
        if self.max_tokens is not None:
            options = dataclasses.replace(options, max_tokens=self.max_tokens)
        return prompt, options


def run(job: Job, model: ModelOptions | str) -> int:
    """Answer with a model in this process, or at a server's address. Return the exit status."""
    files.protect_inputs([*job.files, *files.model_files(model)])
    with batch.engine_on_demand(model, lambda options: foretell.Describer(options)) as engine:
        # With a server, no model is waiting to be loaded, and the server checks each input itself.
        local = not isinstance(model, str)
        names = job.files if local and not job.together else ()
        refused = batch.refusals(names, lambda name: _check(name, _source(name), job))

        def describe(names: Sequence[str]) -> bool:
            checked = len(names) < len(job.files) and batch.can_reopen(names[0])
            return _describe(engine, job, names, refused.get(names[0]), check=local and not checked)

        return batch.exit_status(map(describe, [job.files] if job.together else [[n] for n in job.files]))


def _describe(
    load: "Callable[[], Client | Describer]",
    job: Job,
    names: Sequence[str],
    refusal: str | None,
    *,
    check: bool,
) -> bool:
    out = answers.create(job.output_format, names, several=len(job.files) > len(names))
    with interrupt.finishing(lambda: batch.emit(out.interrupted)):
        if refusal is not None:
            batch.emit(out.end, refusal)
            return False
        try:
            started = time.perf_counter()
            sources = [_source(name) for name in names]
            videos = [name for name, source in zip(names, sources, strict=True) if is_video(source)]
            opening = time.perf_counter() - started
            if videos and len(sources) > 1:
                raise InputError(f"{videos[0]}: it is a video, and --together takes pictures")
            if check or job.output_format in ("srt", "vtt"):
                for name, source in zip(names, sources, strict=True):
                    _check(name, source, job)
        except InputError as error:
            return _fail(names, out, error)
        engine = load()
        try:
            if videos:
                _caption(engine, job, sources[0], out, opening)
            else:
                _answer(engine, job, sources, out, opening)
        except ForetellError as error:
            return _fail(names, out, error)
        batch.emit(out.end)
        return True


def _fail(names: Sequence[str], out: answers.Output, error: ForetellError) -> bool:
    # First, as standard error may be the same terminal, and an answer's line may be unfinished.
    if not isinstance(error, OptionError):
        batch.emit(out.end, str(error))
    batch.report(next((name for name in names if f"{name}:" in str(error)), ", ".join(names)), error)
    return False


def _check(name: str, source: Path | bytes, job: Job) -> None:
    """Decode a picture, or a video's first frame, so that a bad one is refused before the model loads."""
    if is_video(source):
        with contextlib.closing(read_frames(source, _FIRST_FRAME_SECONDS)) as frames:
            next(frames, None)
        return
    load_picture(source, name)
    if job.output_format in ("srt", "vtt"):
        raise InputError(f"it is a picture, and --format {job.output_format} needs a video")


def _source(name: str) -> Path | bytes:
    """A pipe is read to its end, since telling a picture from a video takes a second look."""
    if os.path.isfile(name):  # noqa: PTH113 (`Path.is_file` raises for a name that is too long)
        return Path(name)
    content = io.BytesIO()
    with batch.standard_input() if name == batch.STDIN else open_path(name) as file:
        for chunk in read_chunks(file):
            content.write(chunk)
            if content.tell() > MAX_FILE_BYTES:
                raise InputError(f"{name}: a pipe may bring at most {MAX_FILE_BYTES >> 20} MiB; give a file")
    return content.getvalue()


def _answer(
    engine: "Client | Describer",
    job: Job,
    pictures: list[Path | bytes],
    out: answers.Output,
    opening: float,
) -> None:
    prompt, options = job.request(video=False)
    with engine.chat([Message.about(pictures, prompt)], options) as events:
        for event in events:
            if isinstance(event, Delta):
                batch.emit(out.delta, event.text)
            elif isinstance(event, Answer):
                batch.emit(out.answer, add_seconds(event, opening))


def _caption(
    engine: "Client | Describer", job: Job, video: Path | bytes, out: answers.Output, opening: float
) -> None:
    prompt, options = job.request(video=True)
    # By each frame's time: the end of its span, and the seconds that decoding it took.
    unanswered: dict[float, tuple[float, float]] = {}

    def inputs() -> Iterator[VideoInput]:
        yield Question(prompt, repeat=True)
        began = time.perf_counter() - opening
        with contextlib.closing(read_frames(video, job.every)) as frames:
            for frame in frames:
                unanswered[frame.seconds] = frame.end, time.perf_counter() - began
                yield Frame(frame.picture, frame.seconds)
                began = time.perf_counter()

    with engine.watch(inputs(), options, live=False) as events:
        for event in events:
            if isinstance(event, Refused):
                raise InputError(f"at {event.time:g} s: {event.error}")
            if isinstance(event, Answer):
                if job.one_sentence and event.finish == "stop":
                    event = dataclasses.replace(event, text=event.text + ".")
                end, decoding = unanswered.pop(event.time)
                batch.emit(out.caption, add_seconds(event, decoding), end)
