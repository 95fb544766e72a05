"""The default microphone, through the optional `sounddevice` package."""

import importlib
import queue
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import AudioFormat
from foretell.media.source import Audio
from foretell.media.stream import decode_stream

_BLOCKS_PER_SECOND = 20
_MAX_BACKLOG_SECONDS = 600
_STALL_SECONDS = 5.0


def open_microphone() -> Audio:
    """Record from now until the result is closed. If any audio is lost, its `chunks` raises `InputError`."""
    sounddevice = _import_sounddevice()
    capture = _CaptureQueue()
    with ExitStack() as stack:
        try:
            device = sounddevice.query_devices(kind="input")
            # Not every device offers 16 kHz, and on a two-input interface the voice may be on either.
            rate, channels = round(device["default_samplerate"]), min(device["max_input_channels"], 2)
            stream = sounddevice.RawInputStream(
                samplerate=rate,
                channels=channels,
                dtype="float32",
                blocksize=rate // _BLOCKS_PER_SECOND,
                callback=capture.receive,
            )
            stack.callback(capture.end)
            stack.callback(stream.close)
            stream.start()
        except (sounddevice.PortAudioError, ValueError) as error:
            raise InputError(f"no microphone can be opened: {error}") from error
        captured = AudioFormat(encoding="f32le", sample_rate=rate, channels=channels)
        resources = stack.pop_all()

    def chunks() -> Iterator[bytes]:
        with resources:
            for samples in decode_stream(capture.chunks(), captured):
                assert not isinstance(samples, Flush)
                yield samples.astype("<f4", copy=False).tobytes()

    return Audio(AudioFormat(encoding="f32le"), None, chunks(), resources)


def _import_sounddevice() -> Any:
    try:
        return importlib.import_module("sounddevice")
    except ImportError as error:
        raise InputError("a microphone needs the sounddevice package: install foretell[mic]") from error
    except OSError as error:
        raise InputError(
            "a microphone needs the PortAudio library: on Debian or Ubuntu, install libportaudio2"
        ) from error


class _CaptureQueue:
    """Carries audio from PortAudio's callback, which must never block, to a reader that may be slow."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[bytes | InputError | None] = queue.SimpleQueue()
        self._failed = False

    def receive(self, data: Any, frames: int, time: object, status: Any) -> None:
        if self._failed:
            return
        if status.input_overflow:
            self._fail("the device overflowed")
        elif self._queue.qsize() >= _MAX_BACKLOG_SECONDS * _BLOCKS_PER_SECOND:
            self._fail(f"reading fell {_MAX_BACKLOG_SECONDS} s behind")
        else:
            self._queue.put(bytes(data))

    def end(self) -> None:
        self._queue.put(None)

    def chunks(self) -> Iterator[bytes]:
        try:
            while (item := self._queue.get(timeout=_STALL_SECONDS)) is not None:
                if isinstance(item, InputError):
                    raise item
                yield item
        except queue.Empty:
            raise InputError("the microphone has stopped sending audio") from None

    def _fail(self, cause: str) -> None:
        self._failed = True
        self._queue.put(InputError(f"audio from the microphone was lost: {cause}"))
