"""Audio follows its container's clock, and the choice of a track."""

import io
import tracemalloc

import av
import numpy as np
import pytest

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import AudioFormat
from foretell.media.pcm import Silence, is_gap
from foretell.media.source import open_audio, paced
from foretell.media.stream import decode_stream
from tests.containers import with_times, with_tracks

FORMATS = [("matroska", "pcm_s16le"), ("webm", "libopus"), ("mp4", "aac"), ("mpegts", "mp2"), ("flv", "aac")]
TONE = (0.5 * np.sin(np.arange(64000) / 5)).astype(np.float32)
WRAP = 2**33 / 90_000


@pytest.fixture(params=["file", "stream"])
def decode(request, media):
    if request.param == "file":
        return lambda data: media.load(data)[0]
    return lambda data: media.stream(media.cut(data, 777))[0]


def sounding(samples):
    """The times at which sound starts and stops, to 20 ms."""
    loud = np.abs(samples[: len(samples) // 320 * 320]).reshape(-1, 320).max(axis=1) > 0.2
    return pytest.approx((np.flatnonzero(np.diff(loud, prepend=False, append=False)) / 50).tolist(), abs=0.1)


@pytest.mark.parametrize(("muxer", "codec"), FORMATS)
def test_a_track_that_starts_after_the_video_starts_late(decode, muxer, codec):
    assert sounding(decode(with_times(TONE, lambda t: t + 12, muxer, codec, video=0))) == [12, 16]


@pytest.mark.parametrize(("muxer", "codec"), FORMATS)
def test_gaps_between_packets_are_silence(decode, muxer, codec):
    data = with_times(TONE, lambda t: t + 20 * (t >= 1) + 0.4 * (t >= 3), muxer, codec)
    assert sounding(decode(data)) == [0, 1, 21, 23, 23.4, 24.4]


@pytest.mark.parametrize("start", [3600, round(WRAP) - 4, round(WRAP) - 1])
def test_a_broadcast_starts_at_zero_even_if_its_clock_wraps(decode, start):
    assert sounding(decode(with_times(TONE, lambda t: t + start + 2, "mpegts", "mp2", video=start))) == [2, 6]


def test_another_program_with_its_own_clock_does_not_move_the_start(decode):
    video = with_times(TONE, lambda t: t + 3600, "mpegts", "mp2", video=100, video_seconds=4)
    assert sounding(decode(video)) == [0, 4]


def patched_times(clock):
    """Matroska whose blocks have times that no muxer would write."""
    data = bytearray(with_times(TONE, lambda t: t))
    with av.open(io.BytesIO(bytes(data))) as container:
        for packet in container.demux():
            if packet.size:
                at = slice(packet.pos + 1, packet.pos + 3)
                shift = round(1000 * clock(packet.pts / 1000)) - packet.pts
                data[at] = (int.from_bytes(data[at], signed=True) + shift).to_bytes(2, signed=True)
    return bytes(data)


@pytest.mark.parametrize(
    "clock",
    [
        lambda t: t and t + 0.04 + 0.04 * np.sin(1000 * t),
        lambda t: t + 25 * (t == 1),
        lambda t: t - 1.5 * (t == 2),
        lambda t: max(t, 2.5) if t >= 1 else t,
        lambda t: t - 2 * (t >= 2),
        lambda t: t - 0.3 * (t >= 2),
        lambda t: 0,
    ],
    ids=["jitter", "one ahead", "one behind", "stall and burst", "reset", "overlap", "stopped"],
)
def test_an_unsteady_clock_neither_moves_nor_loses_a_sample(decode, clock):
    assert np.array_equal(decode(patched_times(clock)), decode(patched_times(lambda t: t)))


def test_a_gap_after_a_reset_is_kept(decode):
    assert sounding(decode(patched_times(lambda t: t - 2 * (t >= 2) + 5 * (t >= 3)))) == [0, 3, 8, 9]


def test_packets_left_out_in_silence_keep_their_time(decode):
    """As with Opus's discontinuous transmission, which sends one packet every 400 ms."""
    data = with_times(TONE, lambda t: t + 19 * min(max(t - 1, 0), 0.2))
    assert len(decode(data)) / 16000 == pytest.approx(7.8, abs=0.002)


@pytest.mark.parametrize(
    "kind", ["m4a", "faststart", "fragmented", "webm", "mka", "ts", "flac", "mp3", "aac", "caf"]
)
def test_joined_files_are_decoded_one_after_the_other(media, decode, kind):
    samples = decode(media.encode(kind) + media.encode(kind, hertz=(700,)))
    assert len(samples) / 16000 == pytest.approx(4.1, abs=0.15)
    media.assert_tone(samples[:32000])
    media.assert_tone(samples[-32000:], 700)


def test_a_flush_just_after_a_gap_is_answered_with_the_audio_after_it():
    data = with_times(TONE[:17600], lambda t: t + 10 * (t >= 1))
    items = list(decode_stream([data, Flush()], AudioFormat()))
    assert isinstance(items[-1], Flush)
    assert sum(item.size for item in items[:-1]) == 177_600


def test_a_gap_of_days_is_never_written_out():
    data = with_times(TONE, lambda t: t + 3 * 86400 * (t >= 2))
    total = (3 * 86400 + 4) * 16000
    tracemalloc.start()
    try:
        assert sum(block.size for block in decode_stream([data], AudioFormat())) == total
        with open_audio(data) as audio:
            blocks = decode_stream(paced(audio, realtime=False), audio.format)
            sizes = np.array([(block.size, is_gap(block)) for block in blocks])
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert sizes[:, 0].sum() == total
    assert sizes[sizes[:, 1] == 0, 0].sum() < 30 * 16000


def test_a_gap_is_zero_bytes_to_any_reader():
    with open_audio(with_times(TONE, lambda t: t + 60 * (t >= 2))) as audio:
        chunks = list(audio.chunks)
    assert any(isinstance(chunk, Silence) for chunk in chunks)
    assert sounding(np.frombuffer(b"".join(chunks), "<f4")) == [0, 2, 62, 64]


def test_a_gap_past_the_limit_is_closed_with_a_warning(decode, caplog):
    assert len(decode(with_times(TONE, lambda t: t + 1e9 * (t >= 2)))) == 64000
    assert "30 days of gaps" in caplog.text


@pytest.fixture(scope="module")
def multitrack(media):
    tones = [media.tone(1, hertz=pitch) for pitch in (300, 500, 700)]
    tags = [{"language": "eng"}, {"language": "fra", "title": "Director\x1b[2J\nerror: %s"}, {}]
    return with_tracks(tones, tags, default=1)


@pytest.mark.parametrize(("track", "pitch"), [(0, 300), (1, 500), (2, 700)])
def test_a_named_track_is_read_without_comment(media, multitrack, caplog, track, pitch):
    media.assert_tone(media.load(multitrack, AudioFormat(track=track))[0], pitch)
    media.assert_tone(media.stream([multitrack], track=track)[0], pitch)
    assert not caplog.text


def test_with_several_tracks_the_default_is_read_and_named(media, multitrack, decode, caplog):
    media.assert_tone(decode(multitrack), 500)
    (message,) = caplog.messages
    assert message.startswith("audio track 1 was read; choose another with --audio-track")
    assert "0 (language 'eng', " in message
    assert r"1 (language 'fra', title 'Director\x1b[2J\nerror: %s', " in message
    with open_audio(multitrack) as audio:
        assert audio.warnings == [message]


def test_a_missing_track_is_refused_with_a_list(media, multitrack):
    with pytest.raises(InputError, match=r"no audio track 3\. The tracks are 0 \(language 'eng'.*, 2 \(mono"):
        open_audio(multitrack, AudioFormat(track=3))
    with pytest.raises(InputError, match="no audio track 3"):
        media.stream([multitrack], track=3)
    for source in (media.encode("wav"), media.encode("ogg"), media.encode("mp3"), media.tone()):
        with pytest.raises(InputError, match="no audio track 1"):
            open_audio(source, AudioFormat(track=1))
