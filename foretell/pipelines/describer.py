"""Answers about pictures and video in this process."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cachetools import LRUCache

from foretell.api.errors import InputError, OptionError, OverloadedError
from foretell.api.events import Stats
from foretell.api.modalities import VLM
from foretell.api.options import ModelOptions
from foretell.api.vision import (
    DEFAULT_PROMPT,
    Answer,
    Cancel,
    Delta,
    DescribeOptions,
    Finish,
    Frame,
    Message,
    Picture,
    Question,
    Refused,
    VideoInput,
    VisionEvent,
    answer_of,
)
from foretell.decoding.engine import Engine
from foretell.decoding.jobs import Meter
from foretell.kernels import Backend
from foretell.media.picture import copy_if_mutable
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import fitting_weights
from foretell.pipelines.pipeline import Pipeline
from foretell.pipelines.stream import EventQueue, Stream, StreamWorker
from foretell.vlm.answerer import Answerer, AnswerRequest
from foretell.vlm.conversation import FRAME_TILES, load_turns, tile_options
from foretell.vlm.eagle import KIND, SHIPPED
from foretell.vlm.frames import FrameFilter
from foretell.vlm.images import ImageInput

MAX_OPEN_QUESTIONS = 8  # in one video stream
_MAX_UNREAD_EVENTS = 256  # beyond these, a video starts no more answers


class Describer(Pipeline):
    """A loaded, warm vision-language model. Many threads may use it at once, and share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        super().__init__(options, VLM)

        def load(name: str, backend: Backend) -> Answerer:
            checkpoint = Checkpoint(name)
            return Answerer(
                checkpoint, backend, lambda: fitting_weights(checkpoint, KIND, SHIPPED, options.drafter)
            )

        self._answerer = self._load(load)
        self.info = self._info(
            KIND if self._answerer.eagle else "model-free: no trained drafter fits this checkpoint"
        )

    def describe(
        self,
        pictures: Picture | list[Picture] | tuple[Picture, ...],
        prompt: str = DEFAULT_PROMPT,
        options: DescribeOptions = DescribeOptions(),
        *,
        cache_salt: str = "",
    ) -> Answer:
        """One question about one picture or several. Here a string among `pictures` is a path."""
        with self.chat([Message.about(pictures, prompt)], options, cache_salt=cache_salt) as events:
            return answer_of(events)

    def chat(
        self,
        messages: Sequence[Message],
        options: DescribeOptions = DescribeOptions(),
        *,
        cache_salt: str = "",
    ) -> Stream[Delta | Answer]:
        """The assistant's next turn, as it is generated. Send the whole conversation each time.

        If the last message is the assistant's, it is the start of the turn, and the answer is the rest.
        Only calls with the same `cache_salt` share cached pictures and conversations.
        """
        began = time.perf_counter()
        request = AnswerRequest(
            self._load_turns(messages, options, cache_salt), options, Meter(), cache_salt=cache_salt
        )
        self._answerer.check(request)
        request.meter.seconds = time.perf_counter() - began

        events = EventQueue[Delta | Answer](_MAX_UNREAD_EVENTS)

        def on_done(result: Answer | BaseException) -> None:
            if isinstance(result, Answer):
                events.put(result)
            events.finish(None if isinstance(result, Answer) else result)

        _submit_answer(self._engine, self._answerer, request, events, on_done)
        return Stream(events)

    def watch(
        self,
        inputs: Iterable[VideoInput],
        options: DescribeOptions = DescribeOptions(),
        *,
        live: bool = True,
        cache_salt: str = "",
    ) -> Stream[VisionEvent]:
        """Answer questions about a video as it arrives. `inputs` is read on another thread.

        With `live`, frames are taken as fast as they come, and the newest wins. Without it, each frame waits
        for the open answers, so none is skipped.
        """
        self._answerer.check_options(options, cache_salt)
        return Stream(_VideoWorker(self._engine, self._answerer, options, live, cache_salt).start(inputs))

    def _load_turns(
        self, messages: Sequence[Message], options: DescribeOptions, cache_salt: str
    ) -> list[tuple[str, list[str | ImageInput]]]:
        """Check a conversation, and return each message's role and parts with the pictures decoded."""
        if not isinstance(messages, Sequence) or not all(isinstance(m, Message) for m in messages):
            raise InputError("a conversation must be a sequence of Message")
        roles = [message.role for message in messages[-2:]]
        begun = roles == ["user", "assistant"] and all(isinstance(part, str) for part in messages[-1].parts)
        if not begun and roles[-1:] != ["user"]:
            raise InputError(
                "a conversation must end with a message from the user, or with the start of the answer to one"
            )
        return load_turns(self._answerer, messages, options, cache_salt)


def _submit_answer(
    engine: Engine,
    answerer: Answerer,
    request: AnswerRequest,
    events: EventQueue[Any],
    on_done: Callable[[Answer | BaseException], None],
    question_id: int = 0,
    frame_time: float = 0.0,
) -> Future[Finish]:
    """Start generating an answer, whose deltas go to `events`. `on_done` is called after the last delta.

    Cancelling the returned future ends the answer with the text so far.
    """
    deltas: list[Delta] = []

    def emit(delta: Delta) -> None:
        with events.lock():  # A forward pass may still be running when its job is cancelled.
            if delta.text and not future.cancelled():
                deltas.append(replace(delta, question=question_id))
                events.put(deltas[-1])

    def finish(_: object) -> None:
        with events.lock():
            if not future.cancelled() and (error := future.exception()) is not None:
                on_done(error)
                return
            answer = Answer(
                text="".join(delta.text for delta in deltas),
                finish="cancelled" if future.cancelled() else future.result(),
                prompt_tokens=request.prompt_tokens,
                cached_tokens=request.cached_tokens,
                encoded_tiles=request.encoded_tiles,
                stats=request.meter.stats(),
                question=question_id,
                time=frame_time,
                choices=request.choices,
                logprobs=tuple(token for delta in deltas for token in delta.logprobs),
            )
            on_done(answer)

    with events.lock():
        future = engine.submit(answerer.answer(request, emit), request.meter)
    future.add_done_callback(finish)
    events.cancel_on_close(future)
    return future


@dataclass(eq=False)
class _OpenQuestion:
    question: Question
    next_frame: Frame | None
    """The frame that waits for an answer."""
    started: bool = False
    """Whether it has been put to any frame."""
    future: Future[Finish] | None = None
    """The job that is answering it now."""
    last_image: ImageInput | None = None
    last_answer: Answer | None = None


class _VideoWorker(StreamWorker[VisionEvent]):
    """Answers a video's open questions side by side. A repeated one goes on to the newest frame."""

    def __init__(
        self, engine: Engine, answerer: Answerer, options: DescribeOptions, live: bool, cache_salt: str
    ) -> None:
        super().__init__(_MAX_UNREAD_EVENTS)
        self._engine, self._answerer, self._options = engine, answerer, options
        self._live, self._cache_salt = live, cache_salt
        tiling = tile_options(options, answerer.model.family, FRAME_TILES)
        self._frames = FrameFilter(answerer.encoder_cache, tiling, options.min_change, cache_salt)
        # By a question's text, the tokens of its last answer, which draft its next one.
        self._previous_tokens = LRUCache[str, Sequence[int]](MAX_OPEN_QUESTIONS)
        self._open: dict[int, _OpenQuestion] = {}  # by the question's id
        self._running: set[_OpenQuestion] = set()  # Their frames are being decoded or answered.
        self._newest_frame: Frame | None = None

    def add_input(self, item: VideoInput) -> None:
        if isinstance(item, Frame):
            item = replace(item, picture=copy_if_mutable(item.picture))
        with self.events.lock():
            match item:
                case Frame():
                    self.events.wait_for(lambda: self._live or self._idle)
                    self._newest_frame = item
                    for entry in self._open.values():
                        if entry.question.repeat or not (entry.next_frame or entry.started):
                            entry.next_frame = item
                case Question():
                    self.events.wait_for_room()  # No other input adds events without bound.
                    self._cancel(item.id)
                    if len(self._open) < MAX_OPEN_QUESTIONS:
                        self._open[item.id] = _OpenQuestion(item, self._newest_frame)
                    else:
                        error = f"{MAX_OPEN_QUESTIONS} questions are open already"
                        self.events.put(Refused(error=error, question=item.id))
                case Cancel():
                    self._cancel(item.id)
                case _:
                    kind = type(item).__name__
                    raise InputError(f"a video's inputs are Frame, Question and Cancel, not {kind}")

    def run(self) -> None:
        while True:
            with self.events.lock():
                self.events.wait_for(lambda: self._waiting or (self.input_ended and self._idle))
                if not self._waiting:
                    break
                entry = min(self._waiting, key=lambda entry: entry.started)  # New questions go first.
                # A slow reader of a live video gets fewer answers, and not older ones.
                self.events.wait_for_room(1 if self._live and entry.started else None)
                if entry not in self._waiting:  # It was cancelled during that wait.
                    continue
                frame, entry.next_frame, entry.started = entry.next_frame, None, True
                self._running.add(entry)
            assert frame is not None
            self._start_answer(entry, frame)
        for entry in self._open.values():
            if not entry.started:
                self.events.put(Refused(error="the video ended with no frame", question=entry.question.id))

    @property
    def _waiting(self) -> list[_OpenQuestion]:
        return [entry for entry in self._open.values() if entry.next_frame and entry not in self._running]

    @property
    def _idle(self) -> bool:
        return not self._running and not self._waiting

    def _cancel(self, question_id: int) -> None:
        if (entry := self._open.pop(question_id, None)) is None:
            return
        if entry.future is None:
            self.events.put(_cancelled_answer(question_id))
        else:
            entry.future.cancel()

    def _start_answer(self, entry: _OpenQuestion, frame: Frame) -> None:
        began, question, meter = time.perf_counter(), entry.question, Meter()
        try:
            image, reused = self._frames.load(frame.picture)
            request = AnswerRequest(
                [("user", [image, question.text])], self._options, meter, cache_salt=self._cache_salt
            )
            self._answerer.check(request)
        except InputError as error:
            self._on_answer(entry, frame, None, error)
            return
        meter.seconds = time.perf_counter() - began
        if reused:
            meter.lossy.add("frame_reuse")
        with self.events.lock():
            if self._open.get(question.id) is not entry:  # It was cancelled while its frame was decoded.
                self._running.remove(entry)
            elif not self._live and entry.last_image is image and (last := entry.last_answer):
                # The picture, question and seed are the same, so the model would give the same answer.
                # A live stream runs the model anyway, or instant answers would come at the camera's rate.
                if last.looped:
                    meter.lossy.add("repetition")
                if last.text:
                    self.events.put(Delta(text=last.text, question=question.id, logprobs=last.logprobs))
                answer = replace(
                    last,
                    cached_tokens=last.prompt_tokens,
                    encoded_tiles=0,
                    stats=meter.stats(),
                    time=frame.time,
                )
                self._on_answer(entry, frame, None, answer)
            else:
                request.previous_output = self._previous_tokens.get(question.text) or ()
                on_done = partial(self._on_answer, entry, frame, request)
                future = _submit_answer(
                    self._engine, self._answerer, request, self.events, on_done, question.id, frame.time
                )
                entry.future = future if entry in self._running else None  # It may be done already.

    def _on_answer(
        self,
        entry: _OpenQuestion,
        frame: Frame,
        request: AnswerRequest | None,
        result: Answer | BaseException,
    ) -> None:
        """Give the result for one frame. `request` is None if the model was not run."""
        question = entry.question
        with self.events.lock():
            is_open = self._open.get(question.id) is entry
            if isinstance(result, Answer):
                self.events.put(result)
            elif not isinstance(result, InputError | OptionError | OverloadedError):
                self.events.finish(result)
            elif is_open or request is not None:
                self.events.put(Refused(error=str(result), question=question.id, time=frame.time))
            if request is not None and not (isinstance(result, Answer) and result.finish == "cancelled"):
                if request.output or request.choices:
                    self._previous_tokens[question.text] = request.output
                    entry.last_image = request.images[0]
                    entry.last_answer = result if isinstance(result, Answer) else None
                if question.repeat and not is_open:  # It was cancelled just too late to cut this one short.
                    self.events.put(_cancelled_answer(question.id))
            if is_open and not question.repeat:
                del self._open[question.id]
            entry.future = None
            self._running.remove(entry)


def _cancelled_answer(question_id: int) -> Answer:
    return Answer(
        text="",
        finish="cancelled",
        prompt_tokens=0,
        cached_tokens=0,
        encoded_tiles=0,
        stats=Stats(),
        question=question_id,
    )
