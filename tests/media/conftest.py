import functools
import io
import threading

import av
import numpy as np
import pytest

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import AudioFormat
from foretell.media.source import open_audio
from foretell.media.stream import decode_stream

# Muxer, encoder, rate and muxer options.
KINDS = {
    "wav": ("wav", "pcm_s16le", 44100, {}),
    "adpcm": ("wav", "adpcm_ima_wav", 16000, {}),
    "flac": ("flac", "flac", 16000, {}),
    "mp3": ("mp3", "libmp3lame", 44100, {}),
    "bare-mp3": ("mp3", "libmp3lame", 22050, {"write_xing": "0", "id3v2_version": "0"}),
    "ogg": ("ogg", "libopus", 48000, {"page_duration": "100000"}),
    "ogg-flac": ("ogg", "flac", 44100, {}),
    "webm": ("webm", "libopus", 48000, {"live": "1"}),
    "mka": ("matroska", "flac", 32000, {}),
    "m4a": ("mp4", "aac", 44100, {}),
    "faststart": ("mp4", "aac", 44100, {"movflags": "faststart"}),
    "fragmented": ("mp4", "aac", 48000, {"movflags": "empty_moov", "frag_duration": "100000"}),
    "mov": ("mov", "pcm_s16be", 48000, {"movflags": "faststart"}),
    "aac": ("adts", "aac", 16000, {}),
    "ts": ("mpegts", "mp2", 48000, {}),
    "aiff": ("aiff", "pcm_s16be", 8000, {}),
    "wv": ("wv", "wavpack", 16000, {}),
    "caf": ("caf", "pcm_s24le", 16000, {}),
}


class Media:
    """Makes recordings of known samples, and decodes them."""

    def __init__(self, folder):
        self._folder = folder

    @staticmethod
    def tone(seconds=2.0, rate=16000, hertz=440.0):
        return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)

    def encode(self, kind, seconds=2.0, *, rate=None, hertz=(440.0,), video=False):
        """A tone on each channel."""
        muxer, codec, usual_rate, options = KINDS[kind]
        rate = rate or usual_rate
        layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(hertz)]
        path = self._folder / "encoded"
        with av.open(str(path), "w", format=muxer, container_options=options) as container:
            pictures = container.add_stream("mpeg4", rate=5, width=64, height=48) if video else None
            stream = container.add_stream(codec, rate=rate, layout=layout)
            for index in range(round(5 * seconds) if video else 0):
                picture = av.VideoFrame.from_ndarray(np.full((48, 64, 3), index, np.uint8), format="rgb24")
                container.mux(pictures.encode(picture))
            if seconds:
                samples = np.stack([self.tone(seconds, rate, pitch) for pitch in hertz], axis=1)
                frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
                frame.sample_rate, frame.pts = rate, 0
                container.mux(stream.encode(frame))
            container.start_encoding()
            container.mux(stream.encode(None))
        return path.read_bytes()

    @staticmethod
    def cut(data, size):
        return [data[start : start + size] for start in range(0, len(data), size)]

    @staticmethod
    def stream(chunks, split_channels=False, **fields):
        items = decode_stream(chunks, AudioFormat(**fields), split_channels=split_channels)
        return np.concatenate([item for item in items if not isinstance(item, Flush)], axis=1)

    @staticmethod
    def load(source, audio_format=None, **options):
        with open_audio(source, audio_format, **options) as audio:
            return np.frombuffer(b"".join(audio.chunks), "<f4").reshape(-1, audio.format.channels).T

    @staticmethod
    def seconds_before_error(data, match, *, live):
        """How much audio comes out before an error that must follow."""
        count = 0
        with pytest.raises(InputError, match=match):
            for item in decode_stream([data], AudioFormat()) if live else open_audio(data).chunks:
                count += item.size if live else len(item) // 4
        return count / 16000

    @staticmethod
    def assert_tone(samples, hertz=440.0, amplitude=0.5):
        """Check pitch and level, away from the ends, where lossy codecs pad."""
        middle = samples[len(samples) // 2 - 2000 :][:4000]
        spectrum = np.abs(np.fft.rfft(middle)) / 2000
        assert spectrum.argmax() * 4 == hertz
        assert spectrum.max() == pytest.approx(amplitude, rel=0.1)

    class Pipe(io.RawIOBase):
        """An unseekable file that gives one chunk for each read."""

        def __init__(self, chunks):
            self.chunks = list(chunks)

        def readable(self):
            return True

        def readinto(self, buffer):
            chunk = self.chunks.pop(0) if self.chunks else b""
            buffer[: len(chunk)] = chunk
            return len(chunk)


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    media = Media(tmp_path_factory.mktemp("media"))
    media.encode = functools.cache(media.encode)
    return media


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def quiet_and_tidy(capfd):
    """No test here may print, or leave a decoder running."""
    before = set(threading.enumerate())
    yield
    assert capfd.readouterr() == ("", "")
    assert not [t for t in set(threading.enumerate()) - before if t.name == "foretell-decoder"]
