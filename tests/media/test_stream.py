import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import AudioFormat
from foretell.media.stream import decode_stream

F32 = AudioFormat(encoding="f32le")


def test_16_khz_floats_pass_through_unchanged(media):
    data = media.tone().tobytes()
    (samples,) = decode_stream([data], F32)
    assert samples.shape == (1, 32000)
    assert samples.dtype == np.float32
    assert samples.tobytes() == data


def test_integers_are_scaled_to_one(media):
    data = np.array([-32768, -1, 0, 16384], "<i2").tobytes()
    assert media.stream([data], encoding="s16le").tolist() == [[-1, -1 / 32768, 0, 0.5]]


@pytest.mark.parametrize("encoding", ["mulaw", "alaw"])
def test_every_g711_code_matches_ffmpeg(media, encoding):
    codec = av.CodecContext.create(f"pcm_{encoding}", "r")
    codec.sample_rate, codec.layout = 16000, "mono"
    (frame,) = codec.decode(av.Packet(bytes(range(256))))
    assert np.array_equal(media.stream([bytes(range(256))], encoding=encoding), frame.to_ndarray() / 32768)


@pytest.mark.parametrize("rate", [1000, 8000, 11025, 44100, 48000, 768000])
def test_resampling_keeps_the_waveform_and_its_timing(media, rate):
    samples = media.stream([media.tone(1, rate, 200).tobytes()], encoding="f32le", sample_rate=rate)
    assert samples.shape == (1, 16000)
    np.testing.assert_allclose(samples[0, 2000:-2000], media.tone(1, hertz=200)[2000:-2000], atol=2e-3)


def test_resampling_does_not_alias(media):
    samples = media.stream([media.tone(1, 48000, 9000).tobytes()], encoding="f32le", sample_rate=48000)
    assert np.abs(samples[0, 500:-500]).max() < 1e-4


@given(
    encoding=st.sampled_from(["s16le", "mulaw", "alaw"]),
    rate=st.sampled_from([8000, 16000, 22050, 44100, 48000]),
    channels=st.sampled_from([1, 2, 3, 12]),
    split=st.booleans(),
    size=st.sampled_from([3, 7, 321, 1024]),
)
def test_samples_do_not_depend_on_chunking(media, encoding, rate, channels, split, size):
    data = np.random.default_rng(0).bytes(12000)
    fields = {"encoding": encoding, "sample_rate": rate, "channels": channels, "split_channels": split}
    assert np.array_equal(media.stream(media.cut(data, size), **fields), media.stream([data], **fields))


@given(rate=st.sampled_from([8000, 11025, 44100, 48000]), counts=st.lists(st.integers(2, 3000), min_size=1))
def test_a_flush_follows_all_its_audio_and_counts_never_drift(rate, counts):
    chunks = [item for count in counts for item in (bytes(2 * count), Flush())]
    total, at_flush = 0, []
    for item in decode_stream(chunks, AudioFormat(encoding="s16le", sample_rate=rate)):
        if isinstance(item, Flush):
            at_flush.append(total)
        else:
            total += item.shape[1]
    assert at_flush == [round(count * 16000 / rate) for count in np.cumsum(counts).tolist()]


def test_a_flush_may_fall_inside_a_sample(media):
    assert media.stream([b"\0", Flush(), b"\x40"], encoding="s16le").tolist() == [[0.5]]


@pytest.mark.parametrize("rate", [1000, 16000])
def test_one_huge_chunk_comes_out_in_bounded_blocks(rate):
    audio_format = AudioFormat(encoding="mulaw", sample_rate=rate)
    lengths = [block.shape[1] for block in decode_stream([bytes(90 * rate)], audio_format)]
    assert sum(lengths) == 90 * 16000
    assert max(lengths) <= 10 * 16000


def test_channels_can_be_kept_apart(media):
    frames = np.stack([media.tone(1, 8000, 440), media.tone(1, 8000, 700)], axis=1)
    left, right = media.stream([frames.tobytes()], True, encoding="f32le", sample_rate=8000, channels=2)
    media.assert_tone(left, 440)
    media.assert_tone(right, 700)


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (b"\0\0\0", "truncated"),
        (np.float32("nan").tobytes(), "NaN"),
        (np.float32("-inf").tobytes(), "infinite"),
        (np.float32(1e30).tobytes(), "far outside"),
    ],
)
def test_good_audio_comes_before_the_error(media, tail, cause):
    chunks = [media.tone(1, 8000).tobytes() + tail]
    count = 0
    with pytest.raises(InputError, match=cause):
        for block in decode_stream(chunks, AudioFormat(encoding="f32le", sample_rate=8000)):
            count += block.size
    assert count == 16000


@pytest.mark.parametrize("encoding", ["s16le", "container"])
def test_flushes_alone_are_answered_and_then_the_stream_is_empty(encoding):
    items = decode_stream([Flush(), b"", Flush()], AudioFormat(encoding=encoding))
    assert [next(items), next(items)] == [Flush(), Flush()]
    with pytest.raises(InputError, match="empty"):
        next(items)
