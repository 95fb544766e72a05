"""The messages of `SpeechService`."""

from typing import Any

from foretell.api.errors import OptionError
from foretell.api.events import Done, Event, Final, Flushed, Partial, Progress, Segment, Transcript, Word
from foretell.api.options import AudioFormat, Encoding, HotWord, Task, TranscribeOptions, Window
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.wire.shared import choice, decode_stats, encode_stats, fields, present

SERVICE = pb.DESCRIPTOR.services_by_name["SpeechService"].full_name

_ENCODINGS: dict[Encoding, pb.Encoding.ValueType] = {
    "container": pb.ENCODING_CONTAINER,
    "s16le": pb.ENCODING_S16LE,
    "f32le": pb.ENCODING_F32LE,
    "mulaw": pb.ENCODING_MULAW,
    "alaw": pb.ENCODING_ALAW,
}
_TASKS: dict[Task, pb.Task.ValueType] = {"transcribe": pb.TASK_TRANSCRIBE, "translate": pb.TASK_TRANSLATE}
_WINDOWS: dict[Window, pb.Window.ValueType] = {"fit": pb.WINDOW_FIT, "full": pb.WINDOW_FULL}
_LIVE = {True: pb.STREAM_MODE_LIVE, False: pb.STREAM_MODE_FILE}


def encode_format(audio_format: AudioFormat) -> pb.AudioFormat:
    return pb.AudioFormat(**{**vars(audio_format), "encoding": _ENCODINGS[audio_format.encoding]})


def decode_format(message: pb.AudioFormat) -> AudioFormat:
    default = AudioFormat()
    return AudioFormat(
        encoding=choice("encoding", message.encoding, _ENCODINGS, default.encoding),
        sample_rate=message.sample_rate or default.sample_rate,
        channels=message.channels or default.channels,
        **present(message, "track"),
    )


def encode_options(options: TranscribeOptions) -> pb.TranscribeOptions:
    enums = {"task": _TASKS[options.task], "window": _WINDOWS[options.window]}
    try:
        hot_words = [pb.HotWord(**vars(word)) for word in options.hot_words]
        return pb.TranscribeOptions(**{**vars(options), **enums, "hot_words": hot_words})
    except (TypeError, ValueError) as error:
        raise OptionError(f"the options cannot be sent: {error}") from None


def decode_options(message: pb.TranscribeOptions) -> TranscribeOptions:
    default = TranscribeOptions()
    return TranscribeOptions(
        languages=tuple(message.languages),
        task=choice("task", message.task, _TASKS, default.task),
        window=choice("window", message.window, _WINDOWS, default.window),
        endpoint_seconds=message.endpoint_seconds or default.endpoint_seconds,
        draft=message.draft or default.draft,
        hot_words=tuple(HotWord(word.text, **present(word, "weight")) for word in message.hot_words),
        **present(message, "retry", "beam", "fusion_seconds", "label_context"),
        **fields(message, "prompt", "words", "split_channels", "seed"),
    )


def encode_config(
    audio_format: AudioFormat, options: TranscribeOptions, *, live: bool, start_sample: int
) -> pb.StreamConfig:
    if not 0 <= start_sample < 2**63:
        raise OptionError(f"start_sample must be a position in the audio, not {start_sample}")
    return pb.StreamConfig(
        format=encode_format(audio_format),
        options=encode_options(options),
        mode=_LIVE[bool(live)],
        start_sample=start_sample,
    )


def encode_earlier(final: Final) -> pb.Final:
    """A final as `StreamConfig.earlier` carries it."""
    return pb.Final(**fields(final, "text", "language", "start", "end", "confidence", "channel"))


def decode_final(message: pb.Final) -> Final:
    own = fields(message, "language", "start", "end", "confidence", "channel", "lag", "interrupted")
    return Final(**own, **_decode_result(message))


def decode_live(message: pb.StreamConfig) -> bool:
    return choice("stream mode", message.mode, _LIVE, True)


def _encode_result(result: Final | Transcript) -> dict[str, Any]:
    return {
        **vars(result),
        "segments": [pb.Segment(**vars(segment)) for segment in result.segments],
        "words": [pb.Word(**vars(word)) for word in result.words],
        "stats": encode_stats(result.stats),
    }


def _decode_result(message: pb.Final | pb.TranscribeResponse) -> dict[str, Any]:
    span = ("start", "end", "confidence", "channel")
    return {
        "text": message.text,
        "segments": tuple(Segment(**fields(s, "text", "language", *span)) for s in message.segments),
        "words": tuple(Word(**fields(word, "word", *span)) for word in message.words),
        "stats": decode_stats(message.stats),
    }


def encode_event(event: Event | Progress) -> pb.StreamTranscribeResponse:
    match event:
        case Partial():
            return pb.StreamTranscribeResponse(partial=pb.Partial(**vars(event)))
        case Final():
            return pb.StreamTranscribeResponse(final=pb.Final(**_encode_result(event)))
        case Flushed():
            return pb.StreamTranscribeResponse(flushed=pb.Flushed(time=event.time))
        case Progress():
            return pb.StreamTranscribeResponse(progress=pb.Progress(time=event.time))
        case Done():
            done = pb.Done(duration=event.duration, stats=encode_stats(event.stats), warnings=event.warnings)
            return pb.StreamTranscribeResponse(done=done)


def decode_event(message: pb.StreamTranscribeResponse) -> Event | Progress | None:
    """None is an event that a newer server has and this version lacks."""
    match message.WhichOneof("event"):
        case "partial":
            return Partial(
                **fields(message.partial, "settled", "tentative", "start", "end", "channel", "lag")
            )
        case "final":
            return decode_final(message.final)
        case "flushed":
            return Flushed(time=message.flushed.time)
        case "progress":
            return Progress(message.progress.time)
        case "done":
            done = message.done
            return Done(duration=done.duration, stats=decode_stats(done.stats), warnings=tuple(done.warnings))
    return None


def encode_transcript(transcript: Transcript) -> pb.TranscribeResponse:
    return pb.TranscribeResponse(**_encode_result(transcript))


def decode_transcript(message: pb.TranscribeResponse) -> Transcript:
    return Transcript(
        language=message.language or None,
        duration=message.duration,
        warnings=tuple(message.warnings),
        **_decode_result(message),
    )
