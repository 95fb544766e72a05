import io
import os
import threading
import tracemalloc

import av
import numpy as np
import pytest
import soxr

from foretell.api.errors import InputError
from foretell.api.options import AudioFormat
from foretell.media.source import Audio, open_audio, paced


def test_paths_bytes_files_and_pipes_agree(media, tmp_path):
    data = media.encode("m4a")
    path = tmp_path / ("pipe:0 é.wav" if os.name == "posix" else "é.wav")
    path.write_bytes(data)
    inside = io.BytesIO(b"prefix" + data)
    inside.seek(6)
    expected = media.stream([data])
    for source in (path, str(path), data, inside, media.Pipe(media.cut(data, 999))):
        assert np.array_equal(media.load(source), expected)
    assert not inside.closed


def test_format_and_duration(media, kind):
    with open_audio(media.encode(kind)) as audio:
        assert audio.format == AudioFormat(encoding="f32le", sample_rate=16000, channels=1)
        if kind != "adpcm":  # Versions of FFmpeg differ on whether they write its byte rate.
            assert audio.duration == (None if kind == "webm" else pytest.approx(2, abs=0.2))


def test_split_channels_are_interleaved(media):
    left, right = media.load(media.encode("flac", hertz=(440, 700)), split_channels=True)
    media.assert_tone(left, 440)
    media.assert_tone(right, 700)


def test_headerless_files(media, tmp_path):
    data = (media.tone(2, 8000) * 32768).astype("<i2").tobytes()
    with open_audio(data, AudioFormat(encoding="s16le", sample_rate=8000)) as audio:
        assert audio.duration == 2
        samples = np.frombuffer(b"".join(audio.chunks), "<f4")
    media.assert_tone(samples)
    (tmp_path / "call.sln").write_bytes(data)
    assert np.array_equal(media.load(tmp_path / "call.sln")[0], samples)


@pytest.mark.parametrize("kind", ["wav", "ogg"])
def test_a_pipe_is_decoded_as_it_arrives(media, kind):
    data = media.encode(kind)
    pipe = media.Pipe(media.cut(data, len(data) // 20))
    with open_audio(io.BufferedReader(pipe)) as audio:
        assert audio.duration is None
        assert next(audio.chunks)
        assert len(pipe.chunks) >= 17


@pytest.mark.parametrize("kind", ["flac", "adpcm"])
def test_a_long_file_is_decoded_lazily_in_flat_memory(media, kind):
    file = io.BytesIO(media.encode(kind, 200))
    tracemalloc.start()
    try:
        with open_audio(file) as audio:
            assert file.tell() < 200_000
            tracemalloc.reset_peak()
            seconds = [len(chunk) / 64000 for chunk in audio.chunks]
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert sum(seconds) == pytest.approx(200, abs=0.2)
    assert 3 <= min(seconds[:-1]) <= max(seconds) <= 10


def test_unreadable_sources_are_input_errors(tmp_path):
    (tmp_path / "empty.wav").touch()
    for source, cause in [
        (tmp_path / "absent.wav", "absent.wav: No such file"),
        (tmp_path, "cannot open"),
        ("nul\0byte", "cannot open"),
        (tmp_path / "empty.wav", "empty"),
        (io.StringIO("text"), "binary file"),
        ([0.0, 0.1], "not list"),
    ]:
        with pytest.raises(InputError, match=cause):
            open_audio(source)


@pytest.mark.parametrize(
    ("error", "expected"),
    [(OSError, InputError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_a_failure_under_ffmpeg_is_raised_and_not_printed(media, error, expected):
    class Failing(io.BytesIO):
        def read(self, count):
            if self.tell() > 70000:
                raise error(5, "Input/output error")
            return super().read(count)

    with pytest.raises(expected, match="Input/output"):
        media.load(Failing(media.encode("aiff", 20)))


def test_audio_can_be_closed_while_another_thread_waits_on_it(media):
    waiting, release = threading.Event(), threading.Event()

    class Stalled(media.Pipe):
        def readinto(self, buffer):
            waiting.set()
            release.wait()
            return super().readinto(buffer)

    audio = open_audio(Stalled([media.encode("ogg")]))
    chunks = []
    sender = threading.Thread(target=chunks.extend, args=(audio.chunks,))
    sender.start()
    waiting.wait()
    try:
        audio.close()
        assert sender.is_alive()
    finally:
        release.set()
        sender.join()
    assert b"".join(chunks) == media.load(media.encode("ogg")).tobytes()


def test_arrays(media):
    tone = media.tone()
    assert open_audio(tone).duration == 2
    for array in (tone, tone.astype(np.float64), tone[None], tone[:, None], np.stack([tone, tone], axis=1)):
        assert np.array_equal(media.load(array)[0], tone)
    assert media.load(np.array([16384, -32768], np.int16)).tolist() == [[0.5, -1]]
    assert np.array_equal(media.load(np.stack([tone, -tone]), split_channels=True), [tone, -tone])
    resampled = media.load(media.tone(12, 44100), AudioFormat(sample_rate=44100))[0]
    np.testing.assert_allclose(resampled[500:-500], media.tone(12)[500:-500], atol=1e-3)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros(9, np.int32), "float or int16"),
        (np.zeros(9, np.complex64), "float or int16"),
        (np.zeros((2, 2, 9)), "shape"),
        (np.zeros((80, 3000)), "shape"),
        (np.zeros(0), "empty"),
        (np.array([0, np.nan]), "NaN"),
        (np.array([1e300]), "infinite"),
    ],
)
def test_bad_arrays(media, array, cause):
    with pytest.raises(InputError, match=cause):
        media.load(array)


def test_wav_files_from_editors_have_the_right_samples(media, data):
    paths = sorted((data / "formats" / "wav").glob("*.wav"))
    assert len(paths) == 18
    for path in paths:
        with av.open(str(path)) as container:
            rate, channels = container.streams.audio[0].rate, container.streams.audio[0].channels
            to_float = av.AudioResampler("flt")
            frames = [out for frame in container.decode(audio=0) for out in to_float.resample(frame)]
        expected = np.concatenate([frame.to_ndarray()[0] for frame in frames]).reshape(-1, channels)
        if path.name.startswith("RIFX"):
            # FFmpeg reads this one in the wrong byte order, which makes noise of it.
            expected = (np.frombuffer(path.read_bytes()[44:], ">i2") / np.float32(32768))[:, None]
            assert np.corrcoef(expected[1:, 0], expected[:-1, 0])[0, 1] > 0.5
        expected = soxr.resample(expected, rate, 16000).T
        np.testing.assert_allclose(
            media.load(path, split_channels=True), expected, atol=1e-5, err_msg=path.name
        )


def test_real_recordings_load_whole(media, data):
    for folder in ("speech-eval", "speech-varied", "non-speech"):
        for path in sorted(p for p in (data / folder).iterdir() if p.suffix in (".flac", ".mp3", ".ogg"))[
            ::8
        ]:
            with av.open(str(path)) as container:
                seconds = sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
            samples = media.load(path)
            assert samples.size == pytest.approx(seconds * 16000, abs=1)
            assert np.array_equal(media.stream(media.cut(path.read_bytes(), 4001)), samples)


def test_paced_cuts_100_ms_messages():
    data = bytes(range(256)) * 125  # 0.25 s of stereo.
    audio = Audio(AudioFormat(encoding="f32le", channels=2), None, iter([data[:800], data[800:]]))
    messages = list(paced(audio, realtime=False, sleep=pytest.fail))
    assert [len(message) for message in messages] == [12800, 12800, 6400]
    assert b"".join(messages) == data


def test_paced_keeps_to_the_clock_despite_late_wakes_and_a_stall(media):
    now = 100.0

    def sleep(seconds):
        nonlocal now
        now += seconds + 0.003

    times = []
    messages = paced(open_audio(media.tone(10.05)), realtime=True, clock=lambda: now, sleep=sleep)
    for _ in messages:
        times.append(now - 100)
        now += 0.25 if len(times) == 2 else 0.01
    assert times[:5] == pytest.approx([0.103, 0.203, 0.453, 0.463, 0.503])
    assert times[-2:] == pytest.approx([10.003, 10.053])


def test_paced_gives_the_last_audio_before_an_error():
    messages = paced(open_audio(bytes(6801), AudioFormat(encoding="f32le")), realtime=False)
    assert [len(next(messages)), len(next(messages))] == [6400, 400]
    with pytest.raises(InputError, match="truncated"):
        next(messages)
