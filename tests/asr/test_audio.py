import pytest
import torch
from transformers import WhisperFeatureExtractor

from foretell.asr.whisper.audio import fitted_window, full_window, log_mel_spectrogram
from tests.speech import samples


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_matches_transformers(bins):
    extract = WhisperFeatureExtractor(feature_size=bins)
    expected = extract(samples(0, 2.345), sampling_rate=16000, return_tensors="pt").input_features[0].T
    torch.testing.assert_close(
        log_mel_spectrogram(samples(0, 2.345), bins, 3000), expected, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(
        log_mel_spectrogram(samples(0, 2.345), bins, 250), expected[:250], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("length", [1, 16_000, 123_457, 440_000])
def test_a_fitted_window_stands_for_every_position_once(length):
    window = fitted_window(length)
    assert len(window.positions) < length / 320 + 70
    assert (window.positions.diff() > 0).all()
    assert window.positions[-1] == 1499
    assert window.key_bias.exp().sum().item() == pytest.approx(1500, abs=0.01)
    assert window.sources.max() == window.frames // 2 - 1


def test_long_audio_gets_the_full_window():
    assert fitted_window(int(29.5 * 16_000)) is full_window()
