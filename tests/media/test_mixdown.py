import io

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

RATE = 16000


def voice(seed=0, seconds=3):
    """Noise in bursts of a syllable's length."""
    envelope = np.sin(2 * np.pi * 2 * np.arange(seconds * RATE) / RATE) ** 2
    return (envelope * noise(seed, seconds)).astype(np.float32)


def noise(seed, seconds=3):
    return np.random.default_rng(seed).normal(0, 0.05, seconds * RATE).astype(np.float32)


def gain(mixed, source):
    return abs(float(mixed @ source / (source @ source)))


@pytest.fixture
def mix(media):
    def mix(channels, layout=None):
        """As a FLAC file with this layout, or as a raw stream."""
        frames = np.stack(channels, axis=1).astype(np.float32)
        if layout is None:
            return media.stream([frames.tobytes()], encoding="f32le", channels=len(channels))[0]
        file = io.BytesIO()
        with av.open(file, "w", format="flac") as container:
            stream = container.add_stream("flac", rate=RATE, layout=layout)
            frame = av.AudioFrame.from_ndarray(frames.reshape(1, -1), format="flt", layout=layout)
            frame.sample_rate, frame.pts = RATE, 0
            container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        return media.load(file.getvalue())[0]

    return mix


def test_ordinary_stereo_is_the_mean(mix):
    left, right = voice() + noise(1), 0.5 * voice() + noise(2)
    assert np.array_equal(mix([left, right]), (left + right) / 2)


@pytest.mark.parametrize(
    ("count", "layout"), [(3, "3.0"), (6, "5.1"), (6, "5.1(side)"), (8, "7.1"), (6, None), (8, None)]
)
def test_dialogue_in_the_centre_stands_above_equally_loud_music_around_it(mix, count, layout):
    channels = [noise(1)] * count
    channels[2] = voice()
    mixed = mix(channels, layout)
    assert gain(mixed, voice()) == pytest.approx(1, abs=0.05)
    assert gain(mixed, noise(1)) < 0.9


@pytest.mark.parametrize(
    ("count", "layout"), [(2, None), (3, "2.1"), (4, "quad"), (6, "5.1"), (8, None), (32, None)]
)
def test_a_voice_on_any_one_channel_is_kept(mix, count, layout):
    for voiced in range(0, count, 1 + count // 9):
        channels = [0.02 * noise(1 + index) for index in range(count)]
        channels[voiced] = channels[voiced] + voice()
        assert gain(mix(channels, layout)[RATE:], voice()[RATE:]) > 0.11, voiced


@pytest.mark.parametrize(("start", "end"), [(0, 3), (1.2, 3), (0, 1.7), (0.7, 2.2)])
@pytest.mark.parametrize(
    ("signs", "layout"),
    [
        ((1, -1), None),
        ((-1, 1), "stereo"),
        ((1, 0, -1), None),
        ((1, 1, -1, -1), None),
        ((1, -1, 0, 0, 0, 0), "5.1"),
    ],
)
def test_speech_survives_wherever_an_inversion_begins_and_ends(mix, signs, layout, start, end):
    inverted = (start * RATE <= np.arange(3 * RATE)) & (np.arange(3 * RATE) < end * RATE)
    mixed = mix([voice() * np.where(inverted, sign, abs(sign)) for sign in signs], layout)
    for syllable, original in zip(mixed.reshape(12, -1), voice().reshape(12, -1), strict=True):
        assert syllable.std() > 0.2 * original.std()


def test_inverting_for_a_loud_opposed_sound_does_not_cancel_speech_that_is_in_phase(mix):
    assert gain(mix([voice() + 2 * noise(1), voice() - 2 * noise(1)]), voice()) > 0.3


@given(channels=st.sampled_from([2, 3, 6]), rate=st.sampled_from([8000, 44100]), size=st.integers(50, 30_000))
def test_changing_gains_do_not_depend_on_chunking(media, channels, rate, size):
    flipping = voice(0, 1) * np.sign(np.sin(np.arange(RATE) / 900))
    data = np.stack([voice(0, 1), flipping, *[voice(1, 1)] * 4][:channels], axis=1).astype("<f4").tobytes()
    fields = {"encoding": "f32le", "channels": channels, "sample_rate": rate}
    assert np.array_equal(media.stream(media.cut(data, size), **fields), media.stream([data], **fields))
