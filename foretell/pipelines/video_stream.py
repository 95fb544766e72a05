"""One video stream's life. A thread takes the inputs as fast as they come, and another starts the answers."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from foretell.api.errors import InputError, OptionError, OverloadedError
from foretell.api.events import Stats
from foretell.api.vision import (
    Answer,
    Cancel,
    Delta,
    DescribeOptions,
    Finish,
    Frame,
    Question,
    Refused,
    VideoInput,
    VisionEvent,
)
from foretell.decoding.engine import Engine, Meter
from foretell.pipelines.outbox import ClosedError, Outbox
from foretell.pipelines.reply import Reply
from foretell.vlm.answerer import Answerer, Request
from foretell.vlm.caches import Recent
from foretell.vlm.looks import Look
from foretell.vlm.scene import Scene

MAX_OPEN = 8
"""Questions of one stream at a time."""


@dataclass(eq=False)
class _Ask:
    question: Question
    frame: Frame | None
    """The frame that waits for an answer."""
    future: Future[Finish] | None = None
    asked: bool = False
    last: tuple[Look, Answer] | None = None
    """The last picture that was answered, and its answer."""


class Watcher:
    def __init__(
        self,
        engine: Engine,
        answerer: Answerer,
        options: DescribeOptions,
        outbox: Outbox[VisionEvent],
        cache_salt: str,
    ) -> None:
        self._engine, self._answerer, self._options, self._outbox = engine, answerer, options, outbox
        self._scene = Scene(answerer.looks, answerer.budget(options), options.min_change, cache_salt)
        self._cache_salt = cache_salt
        self._earlier = Recent[str, Sequence[int]](MAX_OPEN)
        """The last answer to each question."""
        self._changed = threading.Condition()
        self._open: dict[int, _Ask] = {}
        self._busy: set[_Ask] = set()
        """Those whose frame is being prepared or answered."""
        self._newest: Frame | None = None
        self._ended = self._stopped = False
        self._error: BaseException | None = None

    def start(self, inputs: Iterable[VideoInput], live: bool) -> None:
        closing: Future[None] = Future()
        closing.add_done_callback(lambda _: self._stop())
        self._outbox.watch(closing)
        for work in (partial(self._read, inputs, live), partial(self._dispatch, live)):
            threading.Thread(target=work, name="foretell-video", daemon=True).start()

    def _read(self, inputs: Iterable[VideoInput], live: bool) -> None:
        try:
            for item in inputs:
                if isinstance(item, Question):  # nothing else adds to the events without bound
                    self._outbox.wait_for_room()
                with self._changed:
                    if isinstance(item, Frame) and not live:
                        self._changed.wait_for(lambda: self._idle or self._stopped)
                    if self._stopped:
                        return
                    self._take(item)
                    self._changed.notify_all()
        except BaseException as error:
            self._error = self._error or error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _take(self, item: VideoInput) -> None:
        match item:
            case Frame(picture):
                # A camera may write its next frame into the same buffer before this one is looked at.
                if isinstance(picture, np.ndarray | bytearray | memoryview):
                    picture = picture.copy() if isinstance(picture, np.ndarray) else bytes(picture)
                self._newest = replace(item, picture=picture)
                for ask in self._open.values():
                    if ask.question.repeat or not (ask.frame or ask.asked):
                        ask.frame = self._newest
            case Question():
                self._cancel(item.id)
                if len(self._open) < MAX_OPEN:
                    self._open[item.id] = _Ask(item, self._newest)
                else:
                    self._outbox.put(
                        Refused(error=f"{MAX_OPEN} questions are open already", question=item.id)
                    )
            case Cancel():
                self._cancel(item.id)
            case _:
                raise InputError(
                    f"a video's inputs are Frame, Question and Cancel, not {type(item).__name__}"
                )

    def _cancel(self, number: int) -> None:
        if (ask := self._open.pop(number, None)) is None:
            return
        if ask.future is None:
            self._outbox.put(_withdrawn(number))
        else:
            ask.future.cancel()

    def _stop(self, error: BaseException | None = None) -> None:
        with self._changed:
            self._stopped, self._error = True, error or self._error
            self._changed.notify_all()

    @property
    def _ready(self) -> list[_Ask]:
        return [ask for ask in self._open.values() if ask.frame and ask not in self._busy]

    @property
    def _idle(self) -> bool:
        return not self._busy and not self._ready

    def _dispatch(self, live: bool) -> None:
        try:
            while (work := self._next(live)) is not None:
                self._begin(*work, live)
        except BaseException as error:
            self._stop(None if isinstance(error, ClosedError) else error)
        with self._changed:
            for ask in self._open.values():
                if not ask.asked and not self._stopped:
                    self._outbox.put(Refused(error="the video ended with no frame", question=ask.question.id))
            self._outbox.finish(self._error)

    def _next(self, live: bool) -> tuple[_Ask, Frame] | None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._stopped or (self._ended and self._idle))
                if self._stopped or not self._ready:
                    return None
                ask = min(self._ready, key=lambda ask: ask.asked)
            # A slow reader of a live video gets fewer answers, and not older ones.
            self._outbox.wait_for_room(1 if live and ask.asked else None)
            with self._changed:
                if ask in self._ready:
                    frame, ask.frame, ask.asked = ask.frame, None, True
                    assert frame is not None
                    self._busy.add(ask)
                    return ask, frame

    def _begin(self, ask: _Ask, frame: Frame, live: bool) -> None:
        began, question = time.perf_counter(), ask.question
        try:
            look, reused = self._scene.see(frame.picture)
            request = Request(
                [("user", [look, question.text])], self._options, Meter(), cache_salt=self._cache_salt
            )
            self._answerer.check(request)
        except InputError as error:
            self._done(ask, frame, None, error)
            return
        request.meter.seconds = time.perf_counter() - began
        if reused:
            request.meter.lossy.add("frame_reuse")
        with self._changed:
            if self._open.get(question.id) is not ask:  # cancelled meanwhile
                self._busy.remove(ask)
                self._changed.notify_all()
                return
            # In a live stream the model sets the pace: instant answers would come at the camera's rate.
            if not live and ask.last is not None and ask.last[0] is look:
                self._repeat(ask, frame, ask.last[1], request.meter.stats())
                return
            request.earlier = self._earlier.get(question.text) or ()
            reply = Reply(self._engine, self._answerer, request, self._outbox.put, question.id, frame.time)
            ask.future = reply.future
            reply.when_done(partial(self._done, ask, frame, request))
            self._outbox.watch(reply.future)

    def _repeat(self, ask: _Ask, frame: Frame, last: Answer, stats: Stats) -> None:
        """Give the last answer again. The picture, question and seed are the same, so the model would too."""
        if last.text:
            self._outbox.put(Delta(text=last.text, question=last.question))
        answer = replace(
            last, cached_tokens=last.prompt_tokens, encoded_tiles=0, stats=stats, time=frame.time
        )
        self._done(ask, frame, None, answer)

    def _done(self, ask: _Ask, frame: Frame, request: Request | None, result: Answer | BaseException) -> None:
        question = ask.question
        with self._changed:
            started, ask.future = ask.future is not None, None
            is_open = self._open.get(question.id) is ask
            if isinstance(result, Answer):
                self._outbox.put(result)
            elif not isinstance(result, InputError | OptionError | OverloadedError):
                self._stop(result)
            elif is_open or started:
                self._outbox.put(Refused(error=str(result), question=question.id, time=frame.time))
            cancelled = isinstance(result, Answer) and result.finish == "cancelled"
            if request is not None and request.output and not cancelled:
                self._earlier.put(question.text, request.output, 1)
                ask.last = (request.looks[0], result) if isinstance(result, Answer) else None
            if is_open and not question.repeat:
                del self._open[question.id]
            elif (
                not is_open and started and question.repeat and not cancelled
            ):  # just too late to cut it short
                self._outbox.put(_withdrawn(question.id))
            self._busy.remove(ask)
            self._changed.notify_all()


def _withdrawn(number: int) -> Answer:
    return Answer(
        text="",
        finish="cancelled",
        prompt_tokens=0,
        cached_tokens=0,
        encoded_tiles=0,
        stats=Stats(),
        question=number,
    )
