import contextlib
import io
import struct
import threading
import wave

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import AudioFormat
from foretell.media import container
from foretell.media.stream import decode_stream

CONTAINER = AudioFormat()
either_way = pytest.mark.parametrize("live", [True, False], ids=["stream", "file"])


def with_length(wav, length):
    at = wav.index(b"data") + 4
    return wav[:at] + struct.pack("<I", length) + wav[at + 4 :]


def test_every_format_gives_its_audio_however_it_is_cut(media, kind):
    data = media.encode(kind)
    whole = media.load(data)
    media.assert_tone(whole[0])
    assert 32000 <= whole.shape[1] < 34500  # Some formats do not record their codec's padding.
    streamed = media.stream([data])
    for size in (321, 1024):
        assert np.array_equal(media.stream(media.cut(data, size)), streamed)
    if kind == "mp3":  # FFmpeg trims an MP3's final padding only if it can seek.
        assert 0 <= streamed.size - whole.size < 1152
        whole, streamed = whole[:, :31800], streamed[:, :31800]
    assert np.array_equal(streamed, whole)


@pytest.mark.parametrize("kind", ["wav", "ogg", "webm", "mp3", "flac", "fragmented"])
@pytest.mark.parametrize("size", [1, 3])
def test_tiny_chunks(media, kind, size):
    data = media.encode(kind, 0.1)
    assert np.array_equal(media.stream(media.cut(data, size)), media.stream([data]))


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg", "webm", "mka", "mov"])
def test_no_sample_is_lost_or_added_at_either_end(media, kind):
    for count in (16000, 16080, 16400):
        assert media.stream([media.encode(kind, count / 16000)]).shape == (1, count)


@pytest.mark.parametrize("kind", ["m4a", "faststart", "mka", "ts"])
def test_video_files_give_their_sound(media, kind):
    data = media.encode(kind, video=True)
    media.assert_tone(media.load(data)[0])
    media.assert_tone(media.stream(media.cut(data, 1024))[0])


@pytest.mark.parametrize("kind", ["wav", "flac", "caf"])
def test_surround_channels_come_out_in_order(media, kind):
    pitches = (200, 300, 400, 500, 600, 700)
    channels = media.stream([media.encode(kind, 1, hertz=pitches)], split_channels=True)
    for samples, pitch in zip(channels, pitches, strict=True):
        media.assert_tone(samples, pitch)


@pytest.mark.parametrize("kind", ["wav", "adpcm", "ogg", "webm", "fragmented", "mp3"])
def test_a_flush_is_answered_with_all_audio_so_far_and_without_more_bytes(media, kind):
    data = media.encode(kind, 4)
    sent = []

    def chunks():
        for piece in media.cut(data, len(data) // 10 + 1):
            sent.append(piece)
            yield piece
            yield Flush()

    count = flushes = 0
    for item in decode_stream(chunks(), CONTAINER):
        if isinstance(item, Flush):
            flushes += 1
            assert len(sent) == flushes
            assert count / 16000 == pytest.approx(0.4 * flushes, abs=0.25)
        else:
            count += item.size
    assert flushes == 10
    assert count == media.stream([data]).size


@pytest.mark.parametrize("kind", ["wav", "ogg", "webm", "fragmented", "mp3", "bare-mp3", "aac"])
def test_live_audio_starts_within_a_fraction_of_a_second(media, kind):
    data = media.encode(kind, 4)
    pieces = iter(media.cut(data, len(data) // 80))  # 50 ms each.
    with contextlib.closing(decode_stream(pieces, CONTAINER)) as items:
        next(items)
    assert 80 - len(list(pieces)) <= (16 if kind in ("bare-mp3", "aac") else 7)


def test_wavs_sent_one_after_another_are_all_decoded(media):
    samples = media.stream([media.encode("wav", 1), media.encode("wav", 1, rate=8000, hertz=(700,))])
    first, second = samples.reshape(2, 16000)
    media.assert_tone(first)
    media.assert_tone(second, 700)


def test_bytes_beyond_the_end_of_a_wav_are_not_dropped_silently(media, caplog):
    assert media.stream([media.encode("wav"), bytes(5000)]).size == 32000
    assert "the rest is ignored" in caplog.text


def test_flushes_after_the_audio_are_answered(media):
    items = list(decode_stream([media.encode("wav"), b"LIST\0\0\0\0", Flush()], CONTAINER))
    assert isinstance(items[-1], Flush)
    assert sum(item.size for item in items[:-1]) == 32000


@pytest.mark.parametrize("length", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_wav_of_unknown_length_runs_to_the_end(media, length):
    data = media.encode("wav")
    assert np.array_equal(media.stream([with_length(data, length) + b"\0"]), media.load(data))


@pytest.mark.parametrize("kind", ["webm", "ogg", "fragmented", "aac", "bare-mp3"])
def test_a_live_stream_may_stop_anywhere(media, kind):
    data = media.encode(kind)
    for end in range(len(data) // 2, len(data) // 2 + 1200, 101):
        assert 0.7 < media.stream([data[:end]]).size / 16000 < 1.4


@either_way
@pytest.mark.parametrize("kind", ["wav", "adpcm", "flac", "mp3", "faststart", "mov"])
def test_truncation_is_reported_after_the_audio(media, kind, live):
    data = media.encode(kind, 8)
    assert 4 < media.seconds_before_error(data[: len(data) * 3 // 4 + 1], "truncated", live=live) < 6.3


@pytest.mark.parametrize("kind", ["ogg", "mka", "aiff", "fragmented"])
def test_formats_that_may_be_live_are_truncated_only_as_files(media, kind):
    data = media.encode(kind, 8)
    assert 4 < media.seconds_before_error(data[: len(data) * 3 // 4 + 1], "truncated", live=False) < 6.3


@either_way
@pytest.mark.parametrize(
    ("kind", "end"), [("m4a", 5000), ("wav", 30), ("mp3", 20), ("webm", 60), ("ogg", 60)]
)
def test_truncation_before_any_audio(media, kind, end, live):
    assert media.seconds_before_error(media.encode(kind)[:end], "truncated", live=live) == 0


@either_way
@pytest.mark.parametrize("kind", ["wav", "flac", "ogg", "webm", "aiff"])
def test_a_header_without_samples_is_empty(media, kind, live):
    media.seconds_before_error(media.encode(kind, 0), "empty", live=live)


@either_way
@pytest.mark.parametrize("kind", ["webm", "ogg", "fragmented"])
def test_a_missing_first_piece_is_named(media, kind, live):
    media.seconds_before_error(media.encode(kind)[1500:], "first piece", live=live)


@either_way
@pytest.mark.parametrize(
    "data",
    [b"x", b"Dear diary,\n" * 500, b"%PDF-1.7\n" + bytes(5000), np.random.default_rng(0).bytes(50000)],
    ids=["byte", "text", "pdf", "noise"],
)
def test_other_data_is_not_audio(media, data, live):
    media.seconds_before_error(data, "not audio", live=live)


def test_raw_speech_without_its_encoding_is_never_taken_for_a_container(media, data):
    for path in sorted((data / "speech-eval").glob("*.flac"))[:100]:
        raw = (media.load(path)[0, :20000] * 32767).astype("<i2").tobytes()
        for live in (True, False):
            assert media.seconds_before_error(raw, "not audio|no audio", live=live) == 0


@either_way
@pytest.mark.parametrize("muxer", ["mp4", "matroska"])
def test_a_silent_video_has_no_audio_track(media, muxer, live):
    file = io.BytesIO()
    with av.open(file, "w", format=muxer) as video:
        stream = video.add_stream("mpeg4", rate=5, width=64, height=48)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8), format="rgb24")))
        video.mux(stream.encode(None))
    media.seconds_before_error(file.getvalue(), "no audio track", live=live)


@either_way
def test_nan_in_a_float_wav(media, live):
    header = (
        b"RIFF\0\0\0\0WAVEfmt " + struct.pack("<IHHIIHH", 16, 3, 1, 16000, 64000, 4, 32) + b"data\0\0\0\0"
    )
    data = header + media.tone(1).tobytes() + np.float32("nan").tobytes()
    assert media.seconds_before_error(data, "NaN", live=live) == 1


@either_way
def test_chained_ogg_may_change_codec_rate_and_channels(media, live):
    data = media.encode("ogg", 1) + media.encode("ogg-flac", 1, hertz=(700, 700))
    data += media.encode("ogg-flac", 1, rate=8000, hertz=(300,))
    samples = media.stream(media.cut(data, 321)) if live else media.load(data)
    for second, pitch in zip(samples.reshape(3, 16000), (440, 700, 300), strict=True):
        media.assert_tone(second, pitch)


def test_split_channels_stay_as_many_as_at_the_start(media):
    mono, stereo = media.encode("ogg-flac", 1), media.encode("ogg-flac", 1, hertz=(300, 700))
    left, right = media.load(stereo + mono, split_channels=True)
    media.assert_tone(left[16000:])
    assert not right[17000:].any()
    assert media.load(mono + stereo, split_channels=True).shape == (1, 32000)


def test_the_rate_may_change_between_frames(media):
    samples = media.stream([media.encode("aac"), media.encode("aac", rate=32000, hertz=(700, 700))])[0]
    media.assert_tone(samples[:32000])
    media.assert_tone(samples[-32000:], 700)


@pytest.mark.parametrize("kind", ["mp3", "bare-mp3", "flac", "ogg", "aac"])
def test_tags_around_the_audio_are_not_faults(media, kind):
    data = media.encode(kind)
    cover = b"ID3\3\0\0\0\x10\0\0" + bytes(1 << 18)
    tagged = cover + data + b"TAG" + b"title".ljust(125)
    assert np.array_equal(media.load(tagged), media.load(data))
    assert np.array_equal(media.stream([tagged]), media.stream([data]))


def test_a_tag_that_is_not_utf_8_is_no_fault(media):
    data = media.encode("flac")
    assert b"encoder=Lavf" in data
    assert np.array_equal(media.load(data.replace(b"encoder=Lavf", b"encoder=Caf\xe9")), media.load(data))


def test_a_damaged_packet_becomes_silence_with_a_warning(media, caplog):
    data = media.encode("m4a")
    with av.open(io.BytesIO(data)) as original:
        packet = list(original.demux())[20]
    samples = media.load(data[: packet.pos] + bytes(packet.size) + data[packet.pos + packet.size :])
    np.testing.assert_allclose(samples[:, 16000:], media.load(data)[:, 16000:], atol=0.02)
    assert "damaged at 0.4 s" in caplog.text


def test_lasting_damage_is_corruption(media):
    data = media.encode("m4a", 8)
    start, end = len(data) // 4, len(data) * 3 // 4
    assert (
        media.seconds_before_error(data[:start] + bytes(end - start) + data[end:], "corrupt", live=False) > 1
    )


def test_the_spool_is_bounded(media, monkeypatch):
    monkeypatch.setattr(container, "MAX_SPOOL_BYTES", 1000)
    media.seconds_before_error(media.encode("m4a"), "too large", live=True)


@pytest.mark.parametrize("error_type", [OSError, EOFError, InputError, KeyboardInterrupt])
@pytest.mark.parametrize("share", [0, 0.01, 0.5])
@pytest.mark.parametrize("kind", ["wav", "webm", "m4a"])
def test_what_the_chunks_raise_passes_through(media, kind, share, error_type):
    error = error_type("from the chunks")
    data = media.encode(kind)

    def chunks():
        assert threading.current_thread() is threading.main_thread()
        yield data[: round(share * len(data))]
        raise error

    with pytest.raises(error_type) as caught:
        media.stream(chunks())
    assert caught.value is error


def test_closing_a_stream_early_stops_its_decoder(media, kind):
    items = decode_stream(media.cut(media.encode(kind), 1024), CONTAINER)
    next(items)
    items.close()
    assert "foretell-decoder" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_wav_samples_are_exact_at_every_width(media, width):
    values = [-(256**width) // 2, -1, 0, 256**width // 4]
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, width, 16000, 0, "NONE", ""))
        writer.writeframes(
            b"".join((v + 128 * (width == 1)).to_bytes(width, "little", signed=width > 1) for v in values)
        )
    assert media.load(file.getvalue()).tolist() == [[-1, -2 / 256**width, 0, 0.5]]


@given(
    kind=st.sampled_from(["wav", "adpcm", "flac", "mp3", "ogg", "webm", "faststart", "fragmented", "aiff"]),
    edits=st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=6),
)
def test_damage_gives_finite_audio_or_an_input_error(media, kind, edits):
    data = bytearray(media.encode(kind, 0.3))
    for at, value in edits:
        data[at] = value
    for decode in (media.load, lambda data: media.stream([data])):
        with contextlib.suppress(InputError):
            assert np.isfinite(decode(bytes(data))).all()
