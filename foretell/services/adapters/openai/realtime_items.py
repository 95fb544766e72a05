"""A speech stream's events as Realtime's items. It does no input or output.

Realtime's deltas can only add text, so they hold settled words. An item ends before the next one's deltas.
"""

import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from foretell.api.errors import InputError
from foretell.api.events import Event, Final, Flushed, Partial, Segment, SpeechStarted, Stats, join_segments

Message = dict[str, Any]

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class EmptyCommitError(InputError):
    code = "input_audio_buffer_commit_empty"


@dataclass
class _Item:
    start: float
    id: str = field(default_factory=lambda: f"item_{secrets.token_hex(10)}")
    end: float = 0.0
    speaking: bool = False
    dropped: bool = False
    segments: list[Segment] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)
    sent: str = ""
    """Of its current utterance."""


class Items:
    """Each `commit` and `clear` must be followed by a `Flush` into the stream, once there is audio."""

    def __init__(self) -> None:
        self.detecting = True
        """Whether a pause ends an item."""
        self.position = 0.0
        """Seconds of audio so far."""
        self._open = _Item(0.0)
        self._flushing: deque[_Item] = deque()
        self._previous: str | None = None

    def commit(self) -> Iterator[Message]:
        if self.position <= self._open.start:
            raise EmptyCommitError("there is no audio to commit")
        self._flushing.append(item := self._close(self.position))
        return self._committed(item)

    def clear(self) -> Iterator[Message]:
        if self.position:
            self._flushing.append(item := self._close(self.position))
            item.dropped = True
        return iter([{"type": "input_audio_buffer.cleared"}])

    def take(self, event: Event) -> Iterator[Message]:
        item = self._flushing[0] if self._flushing else self._open
        if isinstance(event, Flushed):
            if not self._flushing.popleft().dropped:
                yield self._completed(item)
        elif isinstance(event, SpeechStarted | Partial | Final) and not item.dropped:
            if (detected := self.detecting and item is self._open) and not item.speaking:
                item.start, item.speaking = event.start, True
                yield _buffer("speech_started", item, audio_start_ms=round(1000 * event.start))
            if isinstance(event, Partial):
                yield from self._delta(item, event.settled)
            if not isinstance(event, Final):
                return
            if detected:
                yield from self._committed(self._close(event.end))
            yield from self._delta(item, event.text)
            item.segments, item.stats, item.sent = (
                [*item.segments, *event.segments],
                item.stats + event.stats,
                "",
            )
            if detected:
                yield self._completed(item)

    def _close(self, end: float) -> _Item:
        item, self._open = self._open, _Item(end)
        item.end = end
        return item

    def _committed(self, item: _Item) -> Iterator[Message]:
        if item.speaking:
            yield _buffer("speech_stopped", item, audio_end_ms=round(1000 * item.end))
        previous, self._previous = self._previous, item.id
        yield _buffer("committed", item, previous_item_id=previous)

    def _delta(self, item: _Item, text: str) -> Iterator[Message]:
        if text.startswith(item.sent):
            delta = " " * bool(item.segments and not item.sent) + text.removeprefix(item.sent)
        else:  # the final has revised some words, which only the whole transcript can put right
            delta = "".join(f" {word}" for word in text.split()[len(item.sent.split()) :])
        if delta.strip():
            item.sent = text
            yield {"type": f"{_TRANSCRIPTION}.delta", "item_id": item.id, "content_index": 0, "delta": delta}

    def _completed(self, item: _Item) -> Message:
        return {
            "type": f"{_TRANSCRIPTION}.completed",
            "item_id": item.id,
            "content_index": 0,
            "transcript": join_segments(item.segments),
            "usage": {"type": "duration", "seconds": round(item.end - item.start, 3)},
            "stats": asdict(item.stats),
        }


def _buffer(kind: str, item: _Item, **fields: object) -> Message:
    return {"type": f"input_audio_buffer.{kind}", "item_id": item.id, **fields}
