"""The options and events of `VisionService`. Requests hold pictures, and are in `foretell.media.wire`."""

from typing import Any

from foretell.api.v1 import vision_pb2 as pb
from foretell.api.vision import Answer, Delta, DescribeOptions, Finish, Refused, VisionEvent
from foretell.api.wire.shared import choice, decode_stats, encode_fields, encode_stats, fields, present

SERVICE = pb.DESCRIPTOR.services_by_name["VisionService"].full_name

_FINISHES: dict[Finish, pb.Finish.ValueType] = {
    "end": pb.FINISH_END,
    "stop": pb.FINISH_STOP,
    "length": pb.FINISH_LENGTH,
    "cancelled": pb.FINISH_CANCELLED,
}


def encode_options(options: DescribeOptions) -> pb.DescribeOptions:
    return encode_fields(pb.DescribeOptions, options)


def decode_options(message: pb.DescribeOptions) -> DescribeOptions:
    named = {name: value for name, value in fields(message, "draft", "draft_visual").items() if value}
    return DescribeOptions(
        stop=tuple(message.stop),
        **named,
        **present(message, "max_tokens", "tiles", "keep_visual", "top_p", "min_change"),
        **fields(message, "temperature", "top_k", "seed"),
    )


def encode_chat_event(event: VisionEvent) -> pb.ChatResponse:
    return pb.ChatResponse(**_encode_event(event))


def encode_watch_event(event: VisionEvent) -> pb.WatchResponse:
    return pb.WatchResponse(**_encode_event(event))


def _encode_event(event: VisionEvent) -> dict[str, Any]:
    match event:
        case Delta():
            return {"delta": pb.Delta(**vars(event))}
        case Answer():
            converted = {"finish": _FINISHES[event.finish], "stats": encode_stats(event.stats)}
            return {"answer": pb.Answer(**{**vars(event), **converted})}
        case Refused():
            return {"refused": pb.Refused(**vars(event))}


def decode_chat_event(message: pb.ChatResponse | pb.WatchResponse) -> Delta | Answer | None:
    """None is an event that a newer server has and this version lacks."""
    match message.WhichOneof("event"):
        case "delta":
            return Delta(**fields(message.delta, "text", "question"))
        case "answer":
            answer = message.answer
            return Answer(
                finish=choice("finish", answer.finish, _FINISHES, "end"),
                stats=decode_stats(answer.stats),
                **fields(
                    answer, "text", "prompt_tokens", "cached_tokens", "encoded_tiles", "question", "time"
                ),
            )
    return None


def decode_watch_event(message: pb.WatchResponse) -> VisionEvent | None:
    if message.HasField("refused"):
        return Refused(**fields(message.refused, "error", "question", "time"))
    return decode_chat_event(message)
