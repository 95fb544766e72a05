import functools
import gc
import io
import os
import random
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from foretell.api.errors import InputError, OptionError
from foretell.media import video
from foretell.media.video import is_video, read_frames
from tests.media.test_confinement import concat, dash, hls, secret, server  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error")

# Muxer, encoder and muxer options.
KINDS = {
    "mp4": ("mp4", "libx264", {}),
    "faststart": ("mp4", "libx264", {"movflags": "faststart"}),
    "fragmented": ("mp4", "libx264", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "mkv": ("matroska", "libx264", {}),
    "webm": ("webm", "libvpx", {}),
    "avi": ("avi", "libx264", {}),
    "ts": ("mpegts", "libx264", {}),
    "flv": ("flv", "libx264", {}),
    "h264": ("h264", "libx264", {}),
}
NOISE = np.random.default_rng(0).integers(0, 256, (30, 8, 64, 1), np.uint8)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "encoded"

    @functools.cache
    def clip(kind, ticks=range(30), *, aspect=None, turn=None):
        """64 by 48, in tenths of a second. Frame n has grey 8n, and a red corner at the top left."""
        muxer, codec, options = KINDS[kind]
        with av.open(str(path), "w", format=muxer, container_options=options) as container:
            stream = container.add_stream(codec, rate=10, width=64, height=48)
            stream.codec_context.thread_count = 1
            if aspect:
                stream.codec_context.sample_aspect_ratio = aspect
            if turn:
                stream.set_display_rotation(turn[0], hflip=turn[1])
            for index, tick in enumerate(ticks):
                pixels = np.full((48, 64, 3), 8 * index, np.uint8)
                pixels[:16, :16] = 255, 0, 0
                pixels[40:] = NOISE[index]  # Gives every frame some bytes, so that a cut falls among them.
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                frame.pts = tick
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        return path.read_bytes()

    return clip


def summary(frames):
    """Each frame's start, end and number."""
    return [(f.seconds, f.end, round(np.asarray(f.picture)[20:28, 28:36].mean() / 8)) for f in frames]


def until_error(source, match):
    frames = []
    with pytest.raises(InputError, match=match):
        for frame in read_frames(source, 0.5):
            frames.append(frame)
    return summary(frames)


@pytest.mark.parametrize("kind", KINDS)
def test_frames_come_at_intervals_whatever_the_file_is_called(clip, kind, tmp_path):
    path = tmp_path / "clip.jpg"
    path.write_bytes(clip(kind))
    for source in (path, str(path), clip(kind)):
        assert is_video(source)
        assert summary(read_frames(source, 1.25)) == [(0, 1.3, 0), (1.3, 2.5, 13), (2.5, 3, 25)]


def test_intervals_shorter_and_longer_than_the_video_can_fill(clip):
    for interval in (0.001, 0.1):
        assert [number for *_, number in summary(read_frames(clip("mp4"), interval))] == list(range(30))
    assert summary(read_frames(clip("mp4"), 60)) == [(0, 3, 0)]
    assert summary(read_frames(clip("mp4", (0,)), 1)) == [(0, 0.1, 0)]


@pytest.mark.parametrize("interval", [0, -1, float("nan")])
def test_a_bad_interval_is_refused_at_once(interval):
    with pytest.raises(OptionError, match="interval"):
        read_frames(b"", interval)


def test_time_counts_from_the_first_frame_and_a_gap_is_not_made_up_for(clip):
    frames = read_frames(clip("mkv", (100, 101, 135, 136, 137, 140)), 1)
    assert summary(frames) == [(0, 3.5, 0), (3.5, 4, 2), (4, 4.1, 5)]


def test_time_goes_on_across_joined_recordings(clip):
    assert summary(read_frames(clip("ts") * 2, 2)) == [(0, 2, 0), (2, 4, 20), (4, 6, 10)]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_and_mirroring_are_applied(clip, degrees, mirrored):
    (plain,) = read_frames(clip("mp4", (0,)), 1)
    (turned,) = read_frames(clip("mp4", (0,), turn=(degrees, mirrored)), 1)
    expected = np.rot90(plain.picture, degrees // 90)
    assert plain.picture.mode == "RGB" and np.allclose(plain.picture.getpixel((4, 4)), (255, 0, 0), atol=12)
    assert np.array_equal(turned.picture, expected[:, ::-1] if mirrored else expected)


@pytest.mark.parametrize(
    ("kind", "aspect", "turn", "size"),
    [("mp4", "2", None, (128, 48)), ("ts", "1/2", None, (64, 96)), ("mp4", "2", (90, False), (48, 128))],
)
def test_pixels_are_made_square(clip, kind, aspect, turn, size):
    data = clip(kind, range(10), aspect=Fraction(aspect), turn=turn)
    assert [frame.picture.size for frame in read_frames(data, 1)] == [size]


def test_only_chosen_frames_are_converted_on_demand_and_none_is_kept(clip, monkeypatch):
    data, converted, convert = clip("mp4", turn=(90, False)), [], video._Track.picture
    monkeypatch.setattr(video._Track, "picture", lambda *both: converted.append(1) or convert(*both))
    frames = read_frames(data, 0.5)
    gc.collect()
    gc.disable()
    try:
        next(frames)
        assert len(converted) == 2  # The second gives the first its end.
        assert len(list(frames)) + 1 == len(converted) == 6
        assert sum(type(item) is av.VideoFrame for item in gc.get_objects()) <= 1
    finally:
        gc.enable()


def test_real_clips(data):
    frames = list(read_frames(data / "video/bottle-detection.mp4", 15))
    assert [round(frame.seconds, 1) for frame in frames] == [0, 15, 30]
    assert (frames[-1].end, frames[-1].picture.size) == (pytest.approx(39.85, abs=0.01), (640, 360))
    assert is_video(data / "video/car-detection.mp4")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "AVIF"])
def test_a_picture_is_not_video_even_if_animated(kind):
    file = io.BytesIO()
    more = {} if kind == "JPEG" else {"save_all": True, "append_images": [Image.new("RGB", (16, 16), "red")]}
    Image.new("RGB", (16, 16)).save(file, kind, **more)
    assert not is_video(file.getvalue())
    until_error(file.getvalue(), "not a video")


def test_other_inputs_are_not_video(media, tmp_path):
    (tmp_path / "notes.mp4").write_text("Not a film.\n" * 300)
    for source, match in [
        (b"", "empty"),
        (None, "not NoneType"),
        (tmp_path / "notes.mp4", "notes.mp4: the input is not a video"),
        (tmp_path / "missing.mp4", "cannot open .*missing.mp4"),
        (tmp_path, "cannot open"),
        ("nul\0byte", "cannot open"),
        *((media.encode(kind, 0.3), "no video track") for kind in ("wav", "mp3", "m4a", "webm")),
    ]:
        assert not is_video(source)
        until_error(source, match)


@pytest.mark.parametrize(("muxer", "codec"), [("mp4", "aac"), ("mp3", "libmp3lame")])
def test_cover_art_is_not_video(muxer, codec):
    file = io.BytesIO()
    with av.open(file, "w", format=muxer) as container:
        sound = container.add_stream(codec, rate=16000, layout="mono")
        art = container.add_stream("png", width=16, height=16, pix_fmt="rgb24")
        art.disposition = av.stream.Disposition.attached_pic
        container.mux(art.encode(av.VideoFrame(16, 16, "rgb24")) + art.encode(None))
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="flt", layout="mono")
        frame.sample_rate = 16000
        container.mux(sound.encode(frame) + sound.encode(None))
    with av.open(io.BytesIO(file.getvalue())) as container:
        assert container.streams.video
    assert not is_video(file.getvalue())
    until_error(file.getvalue(), "no video track")


@pytest.mark.skipif(os.name != "posix", reason="makes a named pipe")
def test_a_pipe_is_not_looked_into(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert not is_video(tmp_path / "pipe")


@pytest.mark.parametrize("kind", ["faststart", "fragmented", "mkv", "webm", "avi", "ts", "flv"])
def test_a_truncated_video_gives_its_frames_and_then_raises(clip, kind, tmp_path):
    path = tmp_path / "cut"
    path.write_bytes(clip(kind)[: len(clip(kind)) * 3 // 4 | 1])
    assert is_video(path)
    frames = until_error(path, "cut: the video is truncated")
    assert frames[:2] == [(0, 0.5, 0), (0.5, 1, 5)]
    assert frames[-1][0] < frames[-1][1] < 3


def test_a_corrupt_video_is_refused_by_name(clip, tmp_path):
    whole = clip("faststart")
    samples = whole.index(b"mdat") + 4
    for data, match in [
        (clip("mp4")[:2000], "index of this MP4"),
        (clip("mkv")[:200], "(truncated|not a video)"),
        (whole[:samples].ljust(len(whole), b"\xff"), "corrupt"),
        (whole.replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzz"), "codec is not supported"),
    ]:
        (tmp_path / "bad").write_bytes(data)
        assert is_video(tmp_path / "bad")
        assert until_error(tmp_path / "bad", f"bad: .*{match}") == []


def test_a_damaged_frame_is_left_out_with_a_warning(clip, caplog):
    data = bytearray(clip("mp4"))
    with av.open(io.BytesIO(data)) as container:
        at = container.streams.video[0].index_entries[12].pos
    data[at : at + 4] = b"\xff" * 4
    assert 20 < len(list(read_frames(bytes(data), 0.1))) < 30
    assert "damaged" in caplog.text


def test_frames_over_the_limit_are_never_decoded(clip, monkeypatch):
    data = bytearray(clip("mp4"))
    struct.pack_into(">HH", data, data.rindex(b"avc1") + 28, 12000, 12000)
    assert until_error(bytes(data), "too large: it has width 12000") == []
    # Only the decoder is told of this limit, as when a header understates the size.
    monkeypatch.setattr(video, "MAX_PIXELS", 1000)
    for kind in ("mp4", "webm", "ts"):
        assert until_error(clip(kind), "too large") == []


@pytest.mark.parametrize("playlist", [hls, concat, dash])
def test_a_playlist_opens_nothing(clip, secret, server, playlist):  # noqa: F811
    url, requests = server
    secret.write_bytes(clip("ts"))
    for target in (secret.name, secret.as_uri(), url):
        assert not is_video(playlist(target))
        assert until_error(playlist(target), "not a video") == []
    assert not is_video(url)
    until_error(url, "URLs are not fetched")
    assert requests == []


@pytest.mark.parametrize("kind", KINDS)
def test_mutated_bytes_give_ordered_frames_or_an_input_error(clip, kind):
    generator = random.Random(0)
    for _ in range(15):
        data = bytearray(clip(kind))
        for _ in range(8):
            data[generator.randrange(-1000, 1000) % len(data)] = generator.randrange(256)
        is_video(bytes(data))
        end = 0
        try:
            for frame in read_frames(bytes(data), 1):
                assert end == frame.seconds < frame.end
                end = frame.end
        except InputError:
            pass
