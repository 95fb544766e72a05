"""A call's audio on its way through a `Transcriber`, whichever protocol brought it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import foretell
from foretell.api.errors import UnavailableError
from foretell.api.events import Event, Final, Flush, Partial, Progress, Transcript, add_seconds
from foretell.api.modalities import public_name
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.media.source import open_audio
from foretell.services.apps.admission import Admission, LiveShare
from foretell.services.apps.call import Call
from foretell.services.apps.servicer import MAX_OPEN_CALLS, Servicer
from foretell.services.config import Application


class Recognition(Servicer):
    """Live streams have a limit of their own, so files and live callers never keep each other out."""

    def __init__(self, application: Application) -> None:
        from foretell.pipelines.capacity import Capacity  # It imports torch, which the front door must not.

        self._transcriber = foretell.Transcriber(application.model)
        super().__init__(application, self._transcriber)
        self.languages = self._transcriber._recognizer.languages
        self.final_model = public_name(self._transcriber._final_model)
        options, scaling = self.defaults.apply(TranscribeOptions()), application.scaling
        self._capacity = Capacity.measure(self._transcriber, options, application.limits.delay_seconds)
        cap = scaling.max_streams or scaling.max_calls or MAX_OPEN_CALLS
        self._live = Admission("live streams", lambda: min(self._capacity.streams, cap), LiveShare)
        self.summary += f"; room for {self._live.limit()} live streams"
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
        start_sample: int = 0,
        earlier: Sequence[Final] = (),
    ) -> Iterator[Event | Progress]:
        if live := isinstance(call.share, LiveShare):
            chunks = map(call.share.hear, chunks)
        options = self.defaults.apply(options)
        events = self._transcriber.stream(
            chunks, audio_format, options, live=live, start_sample=start_sample, earlier=earlier
        )
        most = self.application.limits.lag_seconds
        origin = time.monotonic() - start_sample / audio_format.sample_rate
        for event in call.relay(events, events.with_progress()):
            # Audio that was sent faster than it is spoken waits for itself, and says nothing of the load.
            if live and isinstance(event, Partial | Final) and event.end < time.monotonic() - origin + 1:
                pause = options.endpoint_seconds
                if options.semantic_endpoint and event.lag > options.max_endpoint_seconds - 0.5:
                    pause = max(pause, options.max_endpoint_seconds)  # It waited for more words.
                self._capacity.observe(event, pause, len(self._live.held()))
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
