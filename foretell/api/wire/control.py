"""The options and chunks of `ControlService`. Requests hold pictures, and are in `foretell.media.wire`."""

from collections.abc import Iterable, Sequence

from foretell.api.control import Action, Chunk, ControlOptions, Status
from foretell.api.errors import ForetellError
from foretell.api.v1 import control_pb2 as pb
from foretell.api.wire.shared import decode_stats, encode_fields, encode_stats, fields, present

SERVICE = pb.DESCRIPTOR.services_by_name["ControlService"].full_name

_NUMBERS: dict[Status, pb.ChunkStatus.ValueType] = {
    "complete": pb.CHUNK_STATUS_COMPLETE,
    "partial": pb.CHUNK_STATUS_PARTIAL,
    "replaced": pb.CHUNK_STATUS_REPLACED,
    "expired": pb.CHUNK_STATUS_EXPIRED,
    "refused": pb.CHUNK_STATUS_REFUSED,
}
_STATUSES = {number: status for status, number in _NUMBERS.items()}


def encode_options(options: ControlOptions) -> pb.ControlOptions:
    return encode_fields(pb.ControlOptions, options)


def decode_options(message: pb.ControlOptions) -> ControlOptions:
    return ControlOptions(
        gripper_values=tuple(message.gripper_values),
        max_action=tuple(message.max_action),
        max_change=tuple(message.max_change),
        tolerance=tuple(message.tolerance),
        **(fields(message, "draft") if message.draft else {}),
        **present(message, "horizon", "norm_key", "crop", "keep_visual", "reuse_change"),
        **fields(message, "early_exit", "max_reuses"),
    )


def encode_actions(actions: Iterable[Sequence[float]]) -> list[pb.Action]:
    return [pb.Action(values=action) for action in actions]


def decode_actions(messages: Iterable[pb.Action]) -> tuple[Action, ...]:
    return tuple(tuple(message.values) for message in messages)


def encode_chunk(chunk: Chunk) -> pb.Chunk:
    return pb.Chunk(
        status=_NUMBERS[chunk.status],
        actions=encode_actions(chunk.actions),
        stats=encode_stats(chunk.stats),
        **fields(chunk, "episode", "step", "forced", "confirmed", "grippers", "error"),
    )


def decode_chunk(message: pb.Chunk) -> Chunk:
    if message.status not in _STATUSES:  # No default: a robot must not act on what it does not understand.
        raise ForetellError(f"this version of Foretell does not know chunk status number {message.status}")
    return Chunk(
        status=_STATUSES[message.status],
        actions=decode_actions(message.actions),
        grippers=tuple(message.grippers),
        stats=decode_stats(message.stats),
        **fields(message, "episode", "step", "forced", "confirmed", "error"),
    )
