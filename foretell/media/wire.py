"""The requests that hold pictures, of `VisionService` and `ControlService`, to messages and back.

Only bytes and pixels come out of a message, so nothing that a client sends can be taken for a path.
"""

import io
from collections.abc import Iterable, Sequence

from google.protobuf.message import Message as Request

from foretell.api import wire
from foretell.api.control import ControlOptions, Observation, check_observation
from foretell.api.errors import InputError
from foretell.api.v1 import control_pb2, picture_pb2
from foretell.api.v1 import vision_pb2 as pb
from foretell.api.vision import Cancel, DescribeOptions, Frame, Message, Picture, Question, VideoInput
from foretell.api.wire import MAX_MESSAGE_BYTES
from foretell.media.picture import RawFrame, encode_picture, load_picture
from foretell.media.reader import error_prefix


def encode_chat(messages: Sequence[Message], options: DescribeOptions) -> pb.ChatRequest:
    request = pb.ChatRequest(options=wire.encode(pb.DescribeOptions, options))
    pictures = []
    for message in messages:
        if not isinstance(message, Message):
            raise InputError(f"a conversation is a list of Message, not of {type(message).__name__}")
        parts = request.messages.add(role=f"ROLE_{message.role.upper()}").parts
        for part in message.parts:
            if isinstance(part, str):
                parts.add(text=part)
            else:
                pictures.append(_fill(parts.add().picture, part))
    _fit(request, pictures, "conversation")
    return request


def decode_messages(request: pb.ChatRequest) -> list[Message]:
    return [
        Message(wire.decode_enum(message, "role", "user"), tuple(map(_decode_part, message.parts)))
        for message in request.messages
    ]


def encode_input(item: VideoInput) -> pb.WatchRequest:
    match item:
        case Frame():
            request = pb.WatchRequest(frame=pb.Frame(time=item.time))
            _fit(request, [_fill(request.frame.picture, item.picture)], "frame")
            return request
        case Question() | Cancel():
            return wire.encode_oneof(pb.WatchRequest, item)
    raise InputError(f"a video's input must be a Frame, a Question or a Cancel, not {type(item).__name__}")


def decode_input(request: pb.WatchRequest) -> VideoInput:
    if request.HasField("frame"):
        return Frame(_decode_picture(request.frame.picture), request.frame.time)
    if isinstance(item := wire.decode_oneof(request), Question | Cancel):
        return item
    raise InputError("after its config, each message of a stream must be a frame, a question or a cancel")


def encode_act(observation: Observation, options: ControlOptions) -> control_pb2.ActRequest:
    request = control_pb2.ActRequest(options=wire.encode(control_pb2.ControlOptions, options))
    _fill_observation(request, observation)
    return request


def encode_observation(observation: Observation) -> control_pb2.ControlRequest:
    request = control_pb2.ControlRequest()
    _fill_observation(request, observation)
    return request


def decode_observation(message: control_pb2.Observation) -> Observation:
    images = {}
    for name in sorted(message.images):  # A map has no order.
        with error_prefix(f"images[{name!r}]"):
            images[name] = _decode_picture(message.images[name])
    return wire.decode(Observation, message, images=images)


def _fill_observation(
    request: control_pb2.ActRequest | control_pb2.ControlRequest, observation: Observation
) -> None:
    check_observation(observation)
    plain = {name: value for name, value in vars(observation).items() if name not in ("images", "scheduled")}
    scheduled = [control_pb2.Action(values=action) for action in observation.scheduled]
    message = request.observation
    message.CopyFrom(control_pb2.Observation(scheduled=scheduled, **plain))
    for name, picture in observation.images.items():
        with error_prefix(f"images[{name!r}]"):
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
    return RawFrame(raw.data, raw.width, raw.height, wire.decode_enum(raw, "layout", "rgb"))


def _fill(message: picture_pb2.Picture, picture: Picture) -> picture_pb2.Picture:
    """In place, since each enclosing constructor would copy the pixels again."""
    content = encode_picture(picture)
    if isinstance(content, RawFrame):
        raw = message.raw
        raw.data, raw.width, raw.height = content.data, content.width, content.height
        raw.layout = picture_pb2.PixelLayout.Value(f"PIXEL_LAYOUT_{content.layout.upper()}")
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
