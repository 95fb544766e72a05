"""Answers about pictures and video in this process."""

import os
import time
from collections.abc import Iterable, Sequence

from foretell.api.errors import InputError, OptionError
from foretell.api.options import ModelOptions
from foretell.api.vision import (
    DEFAULT_PROMPT,
    Answer,
    Delta,
    DescribeOptions,
    Message,
    Picture,
    VideoInput,
    VisionEvent,
    answer_of,
)
from foretell.decoding.engine import Meter
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import fitting_weights
from foretell.pipelines.outbox import Outbox, Stream
from foretell.pipelines.pipeline import Pipeline
from foretell.pipelines.reply import Reply
from foretell.pipelines.video_stream import Watcher
from foretell.vlm.answerer import Answerer, Request
from foretell.vlm.drafts import check_draft
from foretell.vlm.eagle.network import SHIPPED
from foretell.vlm.eagle.shape import KIND
from foretell.vlm.looks import Look
from foretell.vlm.model import DEFAULT_MODEL

MAX_TILES = 128
"""In one conversation."""

_UNREAD_EVENTS = 256  # beyond these, a video starts no more answers


class Describer(Pipeline):
    """A loaded, warm vision-language model. Many threads may use it at once, and share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        if options.head is not None or options.language_model is not None:
            raise OptionError("a label-context head and a language model are for speech recognition")
        super().__init__(options, DEFAULT_MODEL)

        def load(name: str, backend: Backend) -> Answerer:
            checkpoint = Checkpoint(name)
            return Answerer(
                checkpoint, backend, lambda: fitting_weights(checkpoint, KIND, SHIPPED, options.drafter)
            )

        self._answerer = self._load(load)
        self.info = self._info(
            KIND if self._answerer.network else "model-free: no trained drafter fits this checkpoint"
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
        """The assistant's next turn, as it is written. Send the whole conversation each time.

        Only calls with the same `cache_salt` share cached pictures and conversations.
        """
        began = time.perf_counter()
        request = Request(self._turns(messages, options, cache_salt), options, Meter(), cache_salt=cache_salt)
        self._answerer.check(request)
        request.meter.seconds = time.perf_counter() - began

        outbox = Outbox[Delta | Answer](_UNREAD_EVENTS)

        def done(result: Answer | BaseException) -> None:
            if isinstance(result, Answer):
                outbox.put(result)
            outbox.finish(None if isinstance(result, Answer) else result)

        reply = Reply(self._engine, self._answerer, request, outbox.put)
        reply.when_done(done)
        outbox.watch(reply.future)
        return Stream(outbox)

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
        check_draft(options, self._answerer.network)
        outbox = Outbox[VisionEvent](_UNREAD_EVENTS)
        Watcher(self._engine, self._answerer, options, outbox, cache_salt).start(inputs, live)
        return Stream(outbox)

    def _turns(
        self, messages: Sequence[Message], options: DescribeOptions, cache_salt: str
    ) -> list[tuple[str, list[str | Look]]]:
        if not isinstance(messages, Sequence) or not all(isinstance(m, Message) for m in messages):
            raise InputError("a conversation must be a sequence of Message")
        if not messages or messages[-1].role != "user":
            raise InputError("a conversation must end with a message from the user")
        count = sum(not isinstance(part, str) for message in messages for part in message.parts)
        budget, looks = self._answerer.budget(options), list[Look]()

        def look_at(picture: Picture) -> Look:
            name = f"picture {len(looks) + 1}" if count > 1 else None
            name = os.fspath(picture) if isinstance(picture, os.PathLike) else name
            looks.append(self._answerer.looks.get(picture, budget, name, cache_salt))
            if sum(look.tiles for look in looks) > MAX_TILES:
                raise InputError(f"the pictures make over {MAX_TILES} tiles; use fewer pictures or tiles")
            return looks[-1]

        return [
            (m.role, [part if isinstance(part, str) else look_at(part) for part in m.parts]) for m in messages
        ]
