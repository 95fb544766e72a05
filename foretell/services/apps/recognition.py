"""A call's audio on its way through a `Transcriber`, whichever protocol brought it."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from foretell.api.errors import OverloadedError, UnavailableError
from foretell.api.events import Event, Final, Flush, Progress, Transcript, add_seconds
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.media.source import open_audio
from foretell.services.apps.call import Call
from foretell.services.config import Application

if TYPE_CHECKING:
    from foretell import Transcriber

_BEHIND, _BEHIND_SECONDS = 0.5, 3.0  # past that share of the lag limit, no stream is admitted for so long


class Recognition:
    def __init__(self, transcriber: "Transcriber", model: str, application: Application) -> None:
        self._transcriber, self.model = transcriber, model
        info, scaling = transcriber.info, application.scaling
        by_compute = max(3 * info.threads, 8) if info.device == "cpu" else math.inf
        self._most = scaling.max_streams or min(by_compute, scaling.max_calls or math.inf)
        self._lag_seconds = application.limits.lag_seconds
        self._live, self._behind_until, self._lock = 0, -math.inf, threading.Lock()

    @property
    def occupancy(self) -> float:
        return self._live / self._most

    def stream(
        self,
        call: Call,
        chunks: Iterable[bytes | Flush],
        audio_format: AudioFormat,
        options: TranscribeOptions,
        encode: Callable[[Event | Progress], Message | None],
        *,
        live: bool = True,
        start_sample: int = 0,
        earlier: Sequence[Final] = (),
    ) -> None:
        with self._admitted() if live else contextlib.nullcontext():
            events = self._transcriber.stream(
                chunks, audio_format, options, live=live, start_sample=start_sample, earlier=earlier
            )
            with events:
                call.on_close(events.close)
                call.open()
                for event in events.with_progress():
                    if (message := encode(event)) is not None:
                        call.send(message, event)
                    if isinstance(event, Final):  # after which a resumed stream is further on
                        self._check(event.lag)

    def transcribe(
        self, call: Call, data: bytes, audio_format: AudioFormat, options: TranscribeOptions
    ) -> Transcript:
        """Not `Transcriber.transcribe`, which could not be stopped when the client goes away."""
        began = time.perf_counter()
        with open_audio(data, audio_format, split_channels=options.split_channels) as audio:
            opening = time.perf_counter() - began
            with self._transcriber.stream(audio.chunks, audio.format, options, live=False) as events:
                call.on_close(events.close)
                return add_seconds(Transcript.from_events(events, audio.warnings), opening)

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        with self._lock:
            if self._live >= self._most:
                raise OverloadedError(
                    f"the server is at its limit of {self._most} live streams; try again later"
                )
            if self._live and time.monotonic() < self._behind_until:
                raise OverloadedError("the server's live streams are falling behind; try again later")
            self._live += 1
        try:
            yield
        finally:
            with self._lock:
                self._live -= 1

    def _check(self, lag: float) -> None:
        if lag > _BEHIND * self._lag_seconds:
            self._behind_until = time.monotonic() + _BEHIND_SECONDS
        if lag > self._lag_seconds:
            raise UnavailableError(
                f"the stream is {lag:.1f} s behind, over the limit of {self._lag_seconds:g}; resume it"
            )
