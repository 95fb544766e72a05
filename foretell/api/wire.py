"""Converts options and events to `foretell.v1` protobuf messages and back.

A dataclass and its message have the same field names, so one pair of functions converts them all. An enum
value such as `TASK_TRANSLATE` is the string `"translate"`, and an unset field takes the dataclass's default.
Requests that hold pictures are converted in `foretell.media.wire`.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, TypeVar, get_args, get_origin

from google.protobuf.message import Message

from foretell.api.control import Chunk
from foretell.api.errors import ForetellError, OptionError
from foretell.api.events import Event, Flush, Progress
from foretell.api.schema import RequestOptions
from foretell.api.speak import Interrupt, SpeakEvent
from foretell.api.vision import Cancel, Question, VisionEvent

SPEECH_SERVICE = "foretell.v1.SpeechService"
VISION_SERVICE = "foretell.v1.VisionService"
CONTROL_SERVICE = "foretell.v1.ControlService"
VOICE_SERVICE = "foretell.v1.VoiceService"

MAX_MESSAGE_BYTES = 32 << 20
"""The largest message that either side accepts."""

OPEN_KEY = "foretell-open"
"""The response header that tells a client that its stream was admitted and its config is good."""

NAME_KEY = "foretell-name"
"""The request header that names a speech stream, so that overlays can follow it."""

STREAM_ID_KEY = "foretell-stream-id"
"""The same in each call of one named stream, so that a call that resumes it may take over its name."""

# What the `oneof` of a stream's message can hold. Each member is named after its class.
_STREAMED = Event | Progress | VisionEvent | Chunk | SpeakEvent | Flush | Interrupt | Question | Cancel
_MEMBERS = {cls: re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower() for cls in get_args(_STREAMED)}
_ONEOF_CLASSES = {member: cls for cls, member in _MEMBERS.items()}

T = TypeVar("T")
MessageT = TypeVar("MessageT", bound=Message)


def encode(message_type: type[MessageT], value: object) -> MessageT:
    """Convert a dataclass to the message that has its fields. Options that the caller left out stay unset."""
    values = vars(value)
    if isinstance(value, RequestOptions):
        values = {name: values[name] for name in ("explicit", *value.explicit)}
    return message_type(**_to_dict(message_type.DESCRIPTOR, values))


def encode_oneof(message_type: type[MessageT], item: object) -> MessageT:
    """Wrap an event or an input in a stream's message. A string goes in the member `text`."""
    member = "text" if isinstance(item, str) else _MEMBERS[type(item)]
    return message_type(**_to_dict(message_type.DESCRIPTOR, {member: item}))


def decode(cls: type[T], message: Message, **values: Any) -> T:
    """Convert a message to the dataclass that has its fields. `values` are fields converted already."""
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        name, descriptor = field.name, message.DESCRIPTOR.fields_by_name[field.name]
        if name in values:
            continue
        value = getattr(message, name)
        if get_origin(field.type) in (tuple, Sequence):
            if value or field.default != ():
                values[name] = tuple(_decode_item(get_args(field.type)[0], item) for item in value)
        elif descriptor.enum_type:
            default = field.default if isinstance(field.default, str) else None
            if value or default is None:
                values[name] = decode_enum(message, name, default)
        elif descriptor.message_type or (message.HasField(name) if descriptor.has_presence else value):
            values[name] = _decode_item(field.type, value)
        elif field.default is dataclasses.MISSING:
            values[name] = None if type(None) in get_args(field.type) else value
    if "explicit" in values:  # The fields that the message holds are explicit too.
        values["explicit"] += tuple(values)
    return cls(**values)


def decode_oneof(message: Message) -> Any:
    """The event or input in a stream's message. None if it is of another kind, as from a newer version."""
    if (member := message.WhichOneof(message.DESCRIPTOR.oneofs[0].name)) == "text":
        return getattr(message, member)
    return decode(_ONEOF_CLASSES[member], getattr(message, member)) if member in _ONEOF_CLASSES else None


def decode_enum(message: Message, name: str, default: str | None = None) -> Any:
    """An enum field as a string. An unknown number is an error, so that nobody acts on a guess."""
    enum: Any = message.DESCRIPTOR.fields_by_name[name].enum_type
    if (number := getattr(message, name)) and number in enum.values_by_number:
        return enum.values_by_number[number].name.removeprefix(_enum_prefix(enum)).lower()
    if number or default is None:
        error = ForetellError if default is None else OptionError  # A status has no default; an option has.
        raise error(f"this version of Foretell does not know {name} number {number}")
    return default


def _decode_item(annotation: Any, value: Any) -> Any:
    # A repeated field cannot hold lists, so a row of numbers travels in a message with the field `values`.
    if get_origin(annotation) in (tuple, Sequence):
        return tuple(value.values)
    return decode(annotation, value) if isinstance(value, Message) else value


def _to_dict(descriptor: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments for a message's constructor, which takes a nested message as a dict."""
    return {name: _encode_field(descriptor.fields_by_name[name], value) for name, value in values.items()}


def _encode_field(field: Any, value: Any) -> Any:
    if field.enum_type:
        return _enum_prefix(field.enum_type) + value.upper()
    if not field.message_type:
        return value
    if dataclasses.is_dataclass(value):
        return _to_dict(field.message_type, vars(value))
    return [_encode_field(field, row) if dataclasses.is_dataclass(row) else {"values": row} for row in value]


def _enum_prefix(enum: Any) -> str:
    return str(enum.values[0].name).removesuffix("UNSPECIFIED")
