"""An answer in progress, as events."""

import threading
from collections.abc import Callable

from foretell.api.vision import Answer, Delta
from foretell.decoding.engine import Engine
from foretell.vlm.answerer import Answerer, Request


class Reply:
    def __init__(
        self,
        engine: Engine,
        answerer: Answerer,
        request: Request,
        emit: Callable[[Delta], None],
        question: int = 0,
        time: float = 0.0,
    ) -> None:
        self._request, self._emit, self._question, self._time = request, emit, question, time
        self._text: list[str] = []
        self._ended = False
        # A pass may still be running when the answer is cancelled, even by the collector inside `_say`.
        self._lock = threading.RLock()
        self.future = engine.submit(answerer.answer(request, self._say), request.meter)
        """Cancelling it ends the answer with the text so far."""

    def when_done(self, done: Callable[[Answer | BaseException], None]) -> None:
        """`done` is called once, after the last delta."""
        self.future.add_done_callback(lambda _: done(self._result()))

    def _say(self, text: str) -> None:
        with self._lock:
            if text and not self._ended:
                self._text.append(text)
                self._emit(Delta(text=text, question=self._question))

    def _result(self) -> Answer | BaseException:
        future, request = self.future, self._request
        with self._lock:
            self._ended = True
        if not future.cancelled() and (error := future.exception()) is not None:
            return error
        return Answer(
            text="".join(self._text),
            finish="cancelled" if future.cancelled() else future.result(),
            prompt_tokens=request.prompt_tokens,
            cached_tokens=request.cached_tokens,
            encoded_tiles=request.encoded_tiles,
            stats=request.meter.stats(),
            question=self._question,
            time=self._time,
        )
