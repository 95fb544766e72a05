"""A call's audio on its way through a `Transcriber`, whichever protocol brought it."""

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from foretell.api.events import Event, Flush, Transcript
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.api.timing import charged
from foretell.media.source import open_audio
from foretell.services.ingress import Call

if TYPE_CHECKING:
    from foretell import Transcriber


class Recognition:
    def __init__(self, transcriber: "Transcriber", model: str) -> None:
        self._transcriber, self.model = transcriber, model

    def stream(
        self,
        call: Call,
        chunks: Iterable[bytes | Flush],
        audio_format: AudioFormat,
        options: TranscribeOptions,
        encode: Callable[[Event], Message | None],
        *,
        live: bool = True,
        start_sample: int = 0,
    ) -> None:
        events = self._transcriber.stream(chunks, audio_format, options, live=live, start_sample=start_sample)
        call.relay(events, encode)

    def transcribe(
        self, call: Call, data: bytes, audio_format: AudioFormat, options: TranscribeOptions
    ) -> Transcript:
        """Not `Transcriber.transcribe`, which could not be stopped when the client goes away."""
        began = time.perf_counter()
        with open_audio(data, audio_format, split_channels=options.split_channels) as audio:
            opening = time.perf_counter() - began
            with self._transcriber.stream(audio.chunks, audio.format, options, live=False) as events:
                call.on_close(events.close)
                return charged(Transcript.from_events(events), opening)
