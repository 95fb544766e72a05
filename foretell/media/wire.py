"""The requests that hold pictures, of `VisionService` and `ControlService`, to messages and back.

Only bytes and pixels come out of a message, so nothing that a client sends can be taken for a path.
"""

import io
from collections.abc import Iterable, Sequence
from typing import Literal

from google.protobuf.message import Message as Request

from foretell.api.control import ControlOptions, Observation, check_observation
from foretell.api.errors import InputError
from foretell.api.v1 import control_pb2, picture_pb2
from foretell.api.v1 import vision_pb2 as pb
from foretell.api.vision import Cancel, DescribeOptions, Frame, Message, Picture, Question, Role, VideoInput
from foretell.api.wire import MAX_MESSAGE_BYTES, control
from foretell.api.wire.shared import choice, fields, present
from foretell.api.wire.vision import encode_options
from foretell.media.picture import RawFrame, encode_picture, load_picture
from foretell.media.reader import naming

_LAYOUTS: dict[Literal["rgb", "bgr"], picture_pb2.PixelLayout.ValueType] = {
    "rgb": picture_pb2.PIXEL_LAYOUT_RGB,
    "bgr": picture_pb2.PIXEL_LAYOUT_BGR,
}
_ROLES: dict[Role, pb.Role.ValueType] = {
    "system": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
}


def encode_chat(messages: Sequence[Message], options: DescribeOptions) -> pb.ChatRequest:
    request = pb.ChatRequest(options=encode_options(options))
    pictures = []
    for message in messages:
        if not isinstance(message, Message):
            raise InputError(f"a conversation is a list of Message, not of {type(message).__name__}")
        parts = request.messages.add(role=_ROLES[message.role]).parts
        for part in message.parts:
            if isinstance(part, str):
                parts.add(text=part)
            else:
                pictures.append(_fill(parts.add().picture, part))
    _fit(request, pictures, "conversation")
    return request


def decode_messages(request: pb.ChatRequest) -> list[Message]:
    return [
        Message(choice("role", message.role, _ROLES, "user"), tuple(map(_decode_part, message.parts)))
        for message in request.messages
    ]


def encode_input(item: VideoInput) -> pb.WatchRequest:
    match item:
        case Frame():
            request = pb.WatchRequest(frame=pb.Frame(time=item.time))
            _fit(request, [_fill(request.frame.picture, item.picture)], "frame")
            return request
        case Question():
            return pb.WatchRequest(question=pb.Question(**vars(item)))
        case Cancel():
            return pb.WatchRequest(cancel=pb.Cancel(**vars(item)))
    raise InputError(f"a video's input must be a Frame, a Question or a Cancel, not {type(item).__name__}")


def decode_input(request: pb.WatchRequest) -> VideoInput:
    match request.WhichOneof("request"):
        case "frame":
            return Frame(_decode_picture(request.frame.picture), request.frame.time)
        case "question":
            return Question(**present(request.question, "text"), **fields(request.question, "id", "repeat"))
        case "cancel":
            return Cancel(request.cancel.id)
    raise InputError("after its config, each message of a stream must be a frame, a question or a cancel")


def encode_act(observation: Observation, options: ControlOptions) -> control_pb2.ActRequest:
    request = control_pb2.ActRequest(options=control.encode_options(options))
    _fill_observation(request, observation)
    return request


def encode_observation(observation: Observation) -> control_pb2.ControlRequest:
    request = control_pb2.ControlRequest()
    _fill_observation(request, observation)
    return request


def decode_observation(message: control_pb2.Observation) -> Observation:
    images = {}
    for name in sorted(message.images):  # A map has no order.
        with naming(f"images[{name!r}]"):
            images[name] = _decode_picture(message.images[name])
    return Observation(
        images,
        state=tuple(message.state),
        scheduled=control.decode_actions(message.scheduled),
        **fields(message, "instruction", "episode", "step"),
        **present(message, "deadline"),
    )


def _fill_observation(
    request: control_pb2.ActRequest | control_pb2.ControlRequest, observation: Observation
) -> None:
    check_observation(observation)
    plain = fields(observation, "instruction", "state", "episode", "step", "deadline")
    message = request.observation
    message.CopyFrom(
        control_pb2.Observation(scheduled=control.encode_actions(observation.scheduled), **plain)
    )
    for name, picture in observation.images.items():
        with naming(f"images[{name!r}]"):
            _fill(message.images[name], picture)
    _fit(request, message.images.values(), "observation")


def _decode_part(part: pb.Part) -> str | bytes | RawFrame:
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "picture":
            return _decode_picture(part.picture)
    raise InputError("each part of a message must be text or a picture")


def _decode_picture(message: picture_pb2.Picture) -> bytes | RawFrame:
    if not message.HasField("raw"):
        return message.encoded
    raw = message.raw
    return RawFrame(raw.data, raw.width, raw.height, choice("pixel layout", raw.layout, _LAYOUTS, "rgb"))


def _fill(message: picture_pb2.Picture, picture: Picture) -> picture_pb2.Picture:
    """In place, since each enclosing constructor would copy the pixels again."""
    content = encode_picture(picture)
    if isinstance(content, RawFrame):
        raw = message.raw
        raw.data, raw.width, raw.height = content.data, content.width, content.height
        raw.layout = _LAYOUTS[content.layout]
    else:
        message.encoded = content
    return message


def _fit(request: Request, pictures: Iterable[picture_pb2.Picture], what: str) -> None:
    """A phone's photograph, once decoded, is over the limit. As a PNG it has the same pixels and may fit."""
    unpacked = [picture for picture in pictures if picture.HasField("raw")]
    while (size := request.ByteSize()) > MAX_MESSAGE_BYTES:
        if not unpacked:
            raise InputError(
                f"the {what} is too large to send: it takes {size:,} bytes, and the limit of a message is"
                f" {MAX_MESSAGE_BYTES >> 20} MiB; scale pictures down, or save them as JPEG"
            )
        picture, file = unpacked.pop(), io.BytesIO()
        load_picture(_decode_picture(picture)).save(file, "PNG", compress_level=1)
        picture.encoded = file.getvalue()
