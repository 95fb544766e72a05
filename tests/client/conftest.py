"""Plain gRPC servers that record what they are sent."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest

from foretell import Delta, DescribeOptions, Done, Flushed, Frame, InputError, Question, Refused, Stats
from foretell.api import wire
from foretell.api.status import KIND_KEY
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.v1 import speech_pb2_grpc, vision_pb2, vision_pb2_grpc
from foretell.api.wire import MAX_MESSAGE_BYTES, OPEN_KEY
from foretell.media.picture import load_picture
from foretell.media.wire import decode_input, decode_messages
from tests.answers import answer


class SpeechServer(speech_pb2_grpc.SpeechServiceServicer):
    def __init__(self):
        self.audio = []
        self.flushes = 0
        self.received_audio = threading.Event()
        self.ended = threading.Event()
        self.faults = []
        """For each of the next calls: None, "never_reads", or the code, kind and details to end it with."""
        self.replies = []
        """Events for the end of every stream."""

    def StreamTranscribe(self, requests, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        context.add_callback(self.ended.set)
        self.config = next(requests).config
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, tuple):
            code, kind, details = fault
            context.set_trailing_metadata(((KIND_KEY, kind),))
            context.abort(code, details)
        context.send_initial_metadata(((OPEN_KEY, "1"),))
        if fault == "never_reads":
            ended.wait()
        for request in requests:
            if request.HasField("flush"):
                self.flushes += 1
                yield wire.encode_oneof(
                    pb.StreamTranscribeResponse, Flushed(time=sum(len(chunk.data) for chunk in self.audio))
                )
            else:
                self.audio.append(request.audio)
                self.received_audio.set()
        yield from map(
            partial(wire.encode_oneof, pb.StreamTranscribeResponse),
            [*self.replies, Done(duration=0, stats=Stats())],
        )


class VisionServer(vision_pb2_grpc.VisionServiceServicer):
    """Acknowledges frames only when a question says `take`."""

    def __init__(self):
        self.inputs = queue.SimpleQueue()
        self.ended = threading.Event()

    def Chat(self, request, context):
        self.messages, self.options = decode_messages(request), wire.decode(DescribeOptions, request.options)
        context.send_initial_metadata(((OPEN_KEY, "1"),))
        yield from map(
            partial(wire.encode_oneof, vision_pb2.ChatResponse), [Delta(text="A cat."), answer("A cat.")]
        )

    def Watch(self, requests, context):
        context.add_callback(self.ended.set)
        self.config = next(requests).config
        context.send_initial_metadata(((OPEN_KEY, "1"),))
        for item in map(decode_input, requests):
            self.inputs.put(item)
            if isinstance(item, Frame):
                frame = item
            elif item == Question("take"):
                yield vision_pb2.WatchResponse(taken={})
            elif isinstance(item, Question):
                try:
                    event = answer(str(load_picture(frame.picture).size), time=frame.time)
                except InputError as error:
                    event = Refused(error=str(error), time=frame.time)
                yield wire.encode_oneof(vision_pb2.WatchResponse, event)


@pytest.fixture
def speech_server():
    yield from serve(SpeechServer(), speech_pb2_grpc.add_SpeechServiceServicer_to_server)


@pytest.fixture
def vision_server():
    yield from serve(VisionServer(), vision_pb2_grpc.add_VisionServiceServicer_to_server)


def serve(servicer, add):
    server = grpc.server(
        ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
    )
    add(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(None).wait()
