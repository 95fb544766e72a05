"""A call's audio on its way through a `Transcriber`, whichever protocol brought it."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import foretell
from foretell.api.errors import UnavailableError
from foretell.api.events import Event, Final, Flush, Progress, Transcript, add_seconds
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.media.source import open_audio
from foretell.services.apps.admission import Admission, LiveShare
from foretell.services.apps.call import Call
from foretell.services.apps.servicer import Servicer
from foretell.services.config import Application


class Recognition(Servicer):
    """Live streams have a limit of their own, so files and live callers never keep each other out."""

    def __init__(self, application: Application) -> None:
        self._transcriber = foretell.Transcriber(application.model)
        super().__init__(application, self._transcriber)
        scaling = application.scaling
        self._live = Admission("live streams", lambda: scaling.max_streams or 8, LiveShare)
        self.admissions.append(self._live)

    def is_live(self, first: Any) -> bool:
        """Whether the call with this first message is a live stream."""
        raise NotImplementedError

    def admission_for(self, first: Any) -> Admission:
        return self._live if self.is_live(first) else super().admission_for(first)

    def stream(
        self,
        call: Call,
        chunks: Iterable[bytes | Flush],
        audio_format: AudioFormat,
        options: TranscribeOptions,
        **resuming: Any,
    ) -> Iterator[Event | Progress]:
        if live := isinstance(call.share, LiveShare):
            chunks = map(call.share.hear, chunks)
        options = self.defaults.apply(options)
        events = self._transcriber.stream(chunks, audio_format, options, live=live, **resuming)
        most = self.application.limits.lag_seconds
        for event in call.relay(events, events.with_progress()):
            yield event
            if isinstance(event, Final) and event.lag > most:  # A resumed stream starts after this final.
                raise UnavailableError(
                    f"the stream is {event.lag:.1f} s behind, over the limit of {most:g}; resume it"
                )

    def transcribe(
        self, call: Call, data: bytes, audio_format: AudioFormat, options: TranscribeOptions
    ) -> Transcript:
        """Not `Transcriber.transcribe`, which could not be stopped when the client goes away."""
        began, options = time.perf_counter(), self.defaults.apply(options)
        with open_audio(data, audio_format, split_channels=options.split_channels) as audio:
            opening = time.perf_counter() - began
            events = self._transcriber.stream(audio.chunks, audio.format, options, live=False)
            with call.closing(events):
                return call.record(add_seconds(Transcript.from_events(events, audio.warnings), opening))
