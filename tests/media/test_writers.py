from fractions import Fraction

import av
import numpy as np
import pytest

from foretell.media.writers import AudioEncoder, AudioWriter, VideoWriter


@pytest.fixture
def pcm(media):
    return (media.tone(1, 22050) * 32768).astype("<i2").tobytes()


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".opus"])
def test_an_audio_file_holds_every_piece(media, pcm, tmp_path, suffix):
    writer = AudioWriter(tmp_path / f"out{suffix}")
    for _ in range(2):
        writer.add(pcm, 22050)
    writer.close()
    (samples,) = media.load(writer.file.path)
    assert len(samples) == pytest.approx(32000, abs=320)  # Opus has frames of 20 ms.
    media.assert_tone(samples)


@pytest.mark.parametrize("codec", ["mp3", "opus", "aac", "flac", "wav"])
def test_a_stream_is_encoded_as_it_comes_except_flac(media, pcm, codec):
    encoder = AudioEncoder(codec)
    first = encoder.add(pcm, 22050)
    assert bool(first) == (codec != "flac")
    media.assert_tone(media.stream([first, encoder.close()])[0])


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_a_video_holds_every_picture_at_its_time(tmp_path, suffix):
    writer = VideoWriter(tmp_path / f"out{suffix}", Fraction(20))
    writer.add(np.full((32, 48, 3), grey, np.uint8) for grey in (0, 100, 200))
    writer.close()
    with av.open(writer.file.path) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.05, 0.1])
    greys = [frame.to_ndarray(format="rgb24").mean() for frame in frames]
    assert greys == pytest.approx([0, 100, 200], abs=3)
