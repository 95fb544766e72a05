"""A plain gRPC server that records what it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from foretell import Done, Flushed, Stats
from foretell.api import wire
from foretell.api.status import KIND_KEY
from foretell.api.v1 import speech_pb2_grpc


class Recorder(speech_pb2_grpc.SpeechServiceServicer):
    def __init__(self):
        self.audio = []
        self.flushes = 0
        self.heard = threading.Event()
        self.ended = threading.Event()
        self.faults = []
        """For each of the next calls: None, "deaf", or the code, kind and details to end it with."""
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
        context.send_initial_metadata(((wire.OPEN_KEY, "1"),))
        if fault == "deaf":
            ended.wait()
        for request in requests:
            if request.HasField("flush"):
                self.flushes += 1
                yield wire.encode_event(Flushed(time=sum(len(chunk.data) for chunk in self.audio)))
            else:
                self.audio.append(request.audio)
                self.heard.set()
        yield from map(wire.encode_event, [*self.replies, Done(duration=0, stats=Stats())])


@pytest.fixture
def peer():
    recorder = Recorder()
    server = grpc.server(ThreadPoolExecutor(4))
    speech_pb2_grpc.add_SpeechServiceServicer_to_server(recorder, server)
    recorder.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield recorder
    server.stop(None).wait()
