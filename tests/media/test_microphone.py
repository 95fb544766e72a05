import sys
from types import SimpleNamespace

import numpy as np
import pytest

from foretell.api.errors import InputError
from foretell.media import microphone
from foretell.media.microphone import open_microphone


class FakeSoundDevice:
    class PortAudioError(Exception):
        pass

    def __init__(self):
        self.device = {"default_samplerate": 48000.0, "max_input_channels": 32}
        self.state = "new"

    def query_devices(self, kind):
        if self.device is None:
            raise self.PortAudioError("Error querying device -1")
        return self.device

    def RawInputStream(self, *, callback, **settings):
        self.callback, self.settings = callback, settings
        return self

    def start(self):
        self.state = "started"

    def close(self):
        self.state = "closed"

    def hear(self, samples, overflow=False):
        buffer = np.stack([samples, samples], axis=1)
        self.callback(memoryview(buffer), len(samples), None, SimpleNamespace(input_overflow=overflow))
        buffer[:] = 0  # PortAudio reuses its buffer.


@pytest.fixture
def device(monkeypatch):
    fake = FakeSoundDevice()
    monkeypatch.setitem(sys.modules, "sounddevice", fake)
    return fake


def test_everything_captured_until_closing_comes_out_at_16_khz(media, device):
    with open_microphone() as audio:
        assert (device.state, device.settings["samplerate"], device.settings["channels"]) == (
            "started",
            48000,
            2,
        )
        for block in media.tone(1, 48000).reshape(20, -1):
            device.hear(block)
    assert device.state == "closed"
    samples = np.frombuffer(b"".join(audio.chunks), "<f4")
    assert (audio.format.sample_rate, audio.format.channels, len(samples)) == (16000, 1, 16000)
    media.assert_tone(samples)


@pytest.mark.parametrize("cause", ["overflowed", "behind", "stopped"])
def test_lost_audio_is_an_error_after_what_was_captured(media, device, monkeypatch, cause):
    monkeypatch.setattr(microphone, "_MAX_BACKLOG_SECONDS", 1)
    monkeypatch.setattr(microphone, "_STALL_SECONDS", 0)
    audio = open_microphone()
    for _ in range(20):
        device.hear(media.tone(0.05, 48000))
    if cause != "stopped":
        device.hear(media.tone(0.05, 48000), overflow=cause == "overflowed")
    heard = 0
    with pytest.raises(InputError, match=cause):
        for chunk in audio.chunks:
            heard += len(chunk) // 4
    assert (heard, device.state) == (16000, "closed")


def test_no_device(device):
    device.device = None
    with pytest.raises(InputError, match="no microphone"):
        open_microphone()


def test_no_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    with pytest.raises(InputError, match=r"foretell\[mic\]"):
        open_microphone()


def test_no_portaudio(monkeypatch, tmp_path):
    (tmp_path / "sounddevice.py").write_text("raise OSError('PortAudio library not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sounddevice", raising=False)
    with pytest.raises(InputError, match="PortAudio"):
        open_microphone()
