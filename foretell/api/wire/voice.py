"""The messages of `VoiceService`."""

from foretell.api.errors import ForetellError, InputError
from foretell.api.events import Flush
from foretell.api.speak import (
    Audio,
    Interrupt,
    Interrupted,
    Outcome,
    SpeakEvent,
    SpeakInput,
    SpeakOptions,
    Spoken,
)
from foretell.api.v1 import speech_pb2
from foretell.api.v1 import voice_pb2 as pb
from foretell.api.wire.shared import decode_stats, encode_fields, encode_stats, fields, present

SERVICE = pb.DESCRIPTOR.services_by_name["VoiceService"].full_name

_NUMBERS: dict[Outcome, pb.SpokenStatus.ValueType] = {
    "complete": pb.SPOKEN_STATUS_COMPLETE,
    "interrupted": pb.SPOKEN_STATUS_INTERRUPTED,
    "refused": pb.SPOKEN_STATUS_REFUSED,
    "runaway": pb.SPOKEN_STATUS_RUNAWAY,
}
_OUTCOMES = {number: outcome for outcome, number in _NUMBERS.items()}


def encode_options(options: SpeakOptions) -> pb.SpeakOptions:
    return encode_fields(pb.SpeakOptions, options)


def decode_options(message: pb.SpeakOptions) -> SpeakOptions:
    draft = fields(message, "draft") if message.draft else {}
    return SpeakOptions(
        **fields(message, "seed", "strict"), **draft, **present(message, "accept", "temperature")
    )


def encode_input(item: SpeakInput) -> pb.SpeakRequest:
    if isinstance(item, str):
        return pb.SpeakRequest(text=item)
    if isinstance(item, Flush):
        return pb.SpeakRequest(flush=speech_pb2.Flush())
    return pb.SpeakRequest(interrupt=pb.Interrupt())


def decode_input(request: pb.SpeakRequest) -> SpeakInput:
    match request.WhichOneof("request"):
        case "text":
            return request.text
        case "flush":
            return Flush()
        case "interrupt":
            return Interrupt()
    raise InputError("after its config, each message of a stream must be text, a flush or an interrupt")


def encode_event(event: SpeakEvent) -> pb.SpeakResponse:
    if isinstance(event, Audio):
        return pb.SpeakResponse(audio=pb.Audio(**vars(event)))
    if isinstance(event, Interrupted):
        return pb.SpeakResponse(interrupted=pb.Interrupted())
    status, stats = _NUMBERS[event.status], encode_stats(event.stats)
    return pb.SpeakResponse(spoken=pb.Spoken(status=status, stats=stats, **fields(event, "text", "error")))


def decode_event(response: pb.SpeakResponse) -> SpeakEvent | None:
    """None is an event of a later version."""
    match response.WhichOneof("event"):
        case "audio":
            return Audio(**fields(response.audio, "pcm", "sample_rate"))
        case "interrupted":
            return Interrupted()
        case "spoken":
            spoken = response.spoken
            if spoken.status not in _OUTCOMES:
                raise ForetellError(f"this version of Foretell does not know status number {spoken.status}")
            status, stats = _OUTCOMES[spoken.status], decode_stats(spoken.stats)
            return Spoken(status=status, stats=stats, **fields(spoken, "text", "error"))
    return None
