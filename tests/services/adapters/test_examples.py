"""The programs of examples/, against the server with tiny models."""

import json
import re
import runpy
import subprocess
import sys
import threading
import time
import wave
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import soxr

from tests.services.harness import ROOT, need_programs
from tests.speech import SENTENCES, cut, samples, silence, spoken, to_pcm


def run(name, server, *arguments):
    program = ["sh" if name.endswith(".sh") else sys.executable, ROOT / "examples" / name]
    result = subprocess.run(
        [*program, server.grpc_address, *arguments], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_captions(server):
    lines = run("captions.py", server).splitlines()
    assert [spoken(line)[1:] for line in lines] == [*map(spoken, SENTENCES)]


def test_camera(server):
    assert run("camera.py", server).startswith("0 s: ")


def test_robot(server):
    """The policy's weights are random, so this shows only that its actions reach the robot."""
    assert re.fullmatch(r"The drawer is (not )?open after [1-9]\d* steps\.\n", run("robot.py", server))


def test_speech(server, tmp_path):
    assert run("speech.py", server, tmp_path / "a.wav").startswith("complete: The door is open.")
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert file.getnframes() > 0


def test_grpcurl(server):
    need_programs("grpcurl")
    assert " ".join(SENTENCES[:2]) in run("grpcurl.sh", server)


def test_an_agent_is_interrupted_and_remembers_only_what_was_heard(server, monkeypatch):
    requests, reply, talking = [], "The door is open. " * 30, threading.Semaphore(0)

    class LanguageModel(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"])
            self.send_response(200)
            self.end_headers()
            for piece in cut(reply, 7):
                self.wfile.write(
                    f"data: {json.dumps({'choices': [{'delta': {'content': piece}}]})}\n\n".encode()
                )

    def user():
        """Says a sentence, and lets the agent talk for a moment before the next."""
        for turn in (samples(0, 3.4), samples(3.4, 8)):
            yield from cut(to_pcm(soxr.resample(turn, 16000, 24000), silence(1.5)), 4800)
            assert talking.acquire(timeout=120)

    def loudspeaker(*_, **__):
        """Plays its first second at once, and the rest far slower than the agent can be stopped."""

        def write(block):
            if device.write.call_count == 50:
                talking.release()
            time.sleep(0.5 * (device.write.call_count >= 50))

        device = mock.MagicMock()
        device.write.side_effect = write
        return device

    microphone, blocks = mock.MagicMock(), user()
    microphone().__enter__().read = lambda frames: (next(blocks, b""), False)
    devices = SimpleNamespace(RawInputStream=microphone, RawOutputStream=loudspeaker)
    monkeypatch.setitem(sys.modules, "sounddevice", devices)
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), LanguageModel) as llm:
        threading.Thread(target=llm.serve_forever, daemon=True).start()
        monkeypatch.setattr(sys, "argv", ["", server.grpc_address, f"http://127.0.0.1:{llm.server_port}/v1"])
        runpy.run_path(str(ROOT / "examples" / "agent.py"))
        llm.shutdown()
    _, first, heard, second = (message["content"] for message in requests[1])
    assert (len(requests), spoken(first), spoken(second)) == (2, *map(spoken, SENTENCES[:2]))
    assert reply.startswith(heard)
    assert 0 < len(heard) < len(reply) / 2
