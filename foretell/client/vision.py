"""The messages of a conversation and of a video stream."""

import dataclasses
import os
import time
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from foretell.api.errors import ForetellError, InputError
from foretell.api.timing import charged
from foretell.api.v1 import vision_pb2 as pb
from foretell.api.vision import (
    Answer,
    Delta,
    DescribeOptions,
    Frame,
    Message,
    Refused,
    VideoInput,
    VisionEvent,
)
from foretell.api.wire import vision as wire
from foretell.client.exchange import Exchange
from foretell.media.wire import encode_chat, encode_input

_MAX_WAITING = 16
"""Inputs of a live stream. It takes questions to fill this, since frames replace each other."""
_REMEMBERED_FAULTS = 256


class ChatExchange(Exchange[Delta | Answer]):
    method = f"/{wire.SERVICE}/Chat"
    reply = pb.ChatResponse
    slow = True

    def __init__(self, messages: Sequence[Message], options: DescribeOptions) -> None:
        super().__init__()
        self._messages = list(messages)
        self._options = options
        self._reading_seconds = 0.0
        self.input_ended = True

    def opening(self) -> pb.ChatRequest:
        began = time.perf_counter()
        request = encode_chat(self._messages, self._options)
        self._reading_seconds = time.perf_counter() - began
        return request

    def receive(self, reply: pb.ChatResponse) -> Delta | Answer | None:
        event = wire.decode_chat_event(reply)
        return charged(event, self._reading_seconds) if isinstance(event, Answer) else event

    def explain(self, error: ForetellError) -> ForetellError:
        """The server can only number the pictures. Here their paths are known."""
        pictures = (part for message in self._messages for part in message.parts if not isinstance(part, str))
        label, _, cause = str(error).partition(": ")
        for number, picture in enumerate(pictures, 1):
            if label == f"picture {number}" and isinstance(picture, os.PathLike):
                return InputError(f"{os.fspath(picture)}: {cause}")
        return error


class WatchExchange(Exchange[VisionEvent]):
    """Sends every input, in order."""

    method = f"/{wire.SERVICE}/Watch"
    reply = pb.WatchResponse
    slow = True

    def __init__(self, options: DescribeOptions) -> None:
        super().__init__()
        self._config = pb.WatchConfig(options=wire.encode_options(options), live=False)
        self._faults: deque[tuple[float, str]] = deque(maxlen=_REMEMBERED_FAULTS)

    def opening(self) -> pb.WatchRequest:
        return pb.WatchRequest(config=self._config)

    def pieces(self, item: VideoInput) -> Iterable[Frame | pb.WatchRequest]:
        return (self._request(item),)

    def receive(self, reply: pb.WatchResponse) -> VisionEvent | None:
        event = wire.decode_watch_event(reply)
        if isinstance(event, Refused) and "empty" in event.error:
            return dataclasses.replace(event, error=dict(self._faults.copy()).get(event.time, event.error))
        return event

    def _request(self, item: VideoInput) -> pb.WatchRequest:
        try:
            return encode_input(item)
        except InputError as error:
            if not isinstance(item, Frame):
                raise
            # As in process, a bad frame matters only to a question about it. The server knows which those
            # are, so it gets an empty picture to refuse, and `receive` puts the real cause back.
            self._faults.append((item.time, str(error)))
            return encode_input(Frame(b"", item.time))


class LiveWatchExchange(WatchExchange):
    """Holds the newest frame until the server has taken the last, or a question needs it.

    Flow control alone would not do: the buffers on the way hold megabytes, which is seconds of video.
    """

    def __init__(self, options: DescribeOptions) -> None:
        super().__init__(options)
        self._config.live = self._config.acknowledge = True
        self._newest: Frame | None = None
        self._on_the_way = 0

    def pieces(self, item: VideoInput) -> Iterable[Frame | pb.WatchRequest]:
        """A frame is encoded only as it leaves, so that the camera is read as fast as it runs."""
        if not isinstance(item, Frame):
            return super().pieces(item)
        # By then the camera may have written its next frame into the same buffer.
        if isinstance(item.picture, np.ndarray):
            return (Frame(item.picture.copy(), item.time),)
        if isinstance(item.picture, bytearray | memoryview):
            return (Frame(bytes(item.picture), item.time),)
        return (item,)

    def put(self, piece: Frame | pb.WatchRequest) -> None:
        if isinstance(piece, Frame):
            self._newest = piece
            return
        if piece.HasField("question"):
            self._release()
        self._queue.append(piece)

    @property
    def full(self) -> bool:
        return len(self._queue) >= _MAX_WAITING

    @property
    def ready(self) -> bool:
        return bool(self._queue) or (self._newest is not None and (self.input_ended or not self._on_the_way))

    def take(self) -> Frame | pb.WatchRequest:
        if not self._queue:
            self._release()
        taken: Frame | pb.WatchRequest = self._queue.popleft()
        return taken

    def encode(self, taken: Frame | pb.WatchRequest) -> pb.WatchRequest:
        return self._request(taken) if isinstance(taken, Frame) else taken

    def receive(self, reply: pb.WatchResponse) -> VisionEvent | None:
        if reply.HasField("taken"):
            self._on_the_way -= 1
        return super().receive(reply)

    def _release(self) -> None:
        if self._newest is not None:
            self._queue.append(self._newest)
            self._newest = None
            self._on_the_way += 1
