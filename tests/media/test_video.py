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
from tests.writing import least_contrast, writing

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
    def clip(kind, ticks=range(30), *, aspect=None, turn=None, sound=None, b_frames=True):
        """64 by 48, in tenths of a second. Frame n has grey 8n, and a red corner at the top left.

        `sound` is the length in seconds of a silent track that starts at 0.
        """
        muxer, codec, options = KINDS[kind]
        if turn and not hasattr(av.VideoStream, "set_display_rotation"):
            pytest.skip("this PyAV cannot write a rotation")
        with av.open(str(path), "w", format=muxer, container_options=options) as container:
            stream = container.add_stream(codec, rate=10, width=64, height=48)
            stream.codec_context.thread_count = 1
            if not b_frames:
                stream.codec_context.max_b_frames = 0
            if aspect:
                stream.codec_context.sample_aspect_ratio = aspect
            if turn:
                stream.set_display_rotation(turn[0], hflip=turn[1])
            if sound:
                audio = container.add_stream("flac", rate=8000, layout="mono")
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.int16), layout="mono")
                silence.sample_rate, silence.pts = 8000, 0
                container.mux(audio.encode(silence) + audio.encode(None))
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
        assert summary(read_frames(source, 1.25)) == [(0, 1.25, 0), (1.25, 2.5, 12), (2.5, 3, 25)]


def test_intervals_shorter_and_longer_than_the_video_can_fill(clip):
    for interval in (0.001, 0.1):
        assert [number for *_, number in summary(read_frames(clip("mp4"), interval))] == list(range(30))
    assert summary(read_frames(clip("mp4"), 60)) == [(0, 3, 0)]
    assert summary(read_frames(clip("mp4", (0,)), 1)) == [(0, 0.1, 0)]


@pytest.mark.parametrize("interval", [0, -1, float("nan")])
def test_a_bad_interval_is_refused_at_once(interval):
    with pytest.raises(OptionError, match="interval"):
        read_frames(b"", interval)


@pytest.mark.parametrize("kind", ["mp4", "faststart", "mkv", "webm", "ts", "flv"])
@pytest.mark.parametrize("first", [0, 100])
def test_each_moment_gets_the_frame_on_screen_and_a_held_frame_comes_once(clip, kind, first):
    ticks = tuple(first + tick for tick in (0, 1, 35, 36, 37, 40, 41))
    # With B-frames and a late start, PyAV 19 writes an MP4 that states too long a duration.
    frames = summary(read_frames(clip(kind, ticks, b_frames=not first), 1))
    assert [(start, number) for start, _, number in frames] == [(0, 0), (1, 1), (4, 5)]
    assert [end for _, end, _ in frames] == pytest.approx([1, 4, 4.2], abs=0.11)


@pytest.mark.parametrize("seed", range(8))
def test_any_frame_times_and_interval_agree_with_a_player(clip, seed):
    generator = random.Random(seed)
    ticks, step = (0, *sorted(generator.sample(range(1, 200), 12))), generator.choice([1, 3, 7, 20])
    expected = {}
    for moment in range(0, ticks[-1] + 1, step):
        expected.setdefault(sum(tick <= moment for tick in ticks) - 1, moment / 10)
    frames = summary(read_frames(clip("webm", ticks), step / 10))
    assert [(number, start) for start, _, number in frames] == list(expected.items())


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_the_last_frame_holds_until_the_sound_ends(clip, kind):
    assert summary(read_frames(clip(kind, (0, 5), sound=9), 2)) == [(0, 2, 0), (2, 9, 1)]


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_picture_that_starts_after_the_sound_keeps_the_containers_clock(clip, kind):
    assert summary(read_frames(clip(kind, (30, 50), sound=8), 2)) == [(0, 6, 0), (6, 8, 1)]


def test_an_hour_long_frame_costs_no_more_than_a_short_one(clip):
    assert summary(read_frames(clip("webm", (0, 36000)), 1e-9)) == [(0, 3600, 0), (3600, 3600.1, 1)]
    assert summary(read_frames(clip("webm"), float("inf"))) == [(0, 3, 0)]


def with_alpha(image, muxer, codec, pixels):
    file = io.BytesIO()
    with av.open(file, "w", format=muxer) as container:
        stream = container.add_stream(codec, rate=10, width=image.width, height=image.height, pix_fmt=pixels)
        if codec.startswith("libvpx"):
            stream.codec_context.options = {"auto-alt-ref": "0"}
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), format="rgba")))
        container.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize("colours", [("white",), ("black",), ("white", "black")], ids="+".join)
@pytest.mark.parametrize(
    "kind",
    [
        ("webm", "libvpx", "yuva420p"),
        ("webm", "libvpx-vp9", "yuva420p"),
        ("mov", "qtrle", "argb"),
        ("mov", "png", "rgba"),
        ("mov", "prores_ks", "yuva444p10le"),
        ("matroska", "ffv1", "bgra"),
    ],
    ids=lambda kind: kind[1],
)
def test_writing_in_a_video_with_alpha_stays_legible(kind, colours):
    image = writing(*colours)
    contrasts = [least_contrast(f.picture, image) for f in read_frames(with_alpha(image, *kind), 0.1)]
    assert len(contrasts) == 3 and min(contrasts) >= 90


def test_an_unused_alpha_channel_hides_nothing():
    data = with_alpha(Image.new("RGBA", (16, 16), (200, 0, 0, 0)), "matroska", "ffv1", "bgra")
    assert [frame.picture.getpixel((0, 0)) for frame in read_frames(data, 1)] == [(200, 0, 0)]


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
        art.disposition = av.stream.Disposition.attached_pic.value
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


def test_an_mp4_that_is_cut_between_two_frames_is_truncated_too(clip):
    with av.open(io.BytesIO(clip("faststart"))) as container:
        at = list(container.demux(video=0))[20].pos
    assert until_error(clip("faststart")[:at], "truncated")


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
        at = list(container.demux(video=0))[12].pos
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
    generator, frames = random.Random(0), 0
    for _ in range(15):
        data = bytearray(clip(kind))
        for _ in range(8):
            data[generator.randrange(-1000, 1000) % len(data)] = generator.randrange(256)
        is_video(bytes(data))
        end = 0
        try:
            for frame in read_frames(bytes(data), 1):
                assert end == frame.seconds < frame.end
                end, frames = frame.end, frames + 1
        except InputError:
            pass
    assert frames  # A reader that refused every mutant would otherwise pass.
