"""What Whisper's partials cost, with the real model."""

import jiwer
import pytest

from foretell import Partial, TranscribeOptions
from tests.speech import PCM, SENTENCES, finals, load, patiently, pcm, results, samples, spoken, to_pcm


@pytest.fixture
def encoded(monkeypatch):
    """The number of positions in each partial's input to the encoder."""
    encoder, lengths = load()._recognizer.whisper.encoder, []

    def encode(inputs, encode=encoder.encode):
        lengths.extend(len(input.window.positions) for input in inputs if input.past_kv)
        return encode(inputs)

    monkeypatch.setattr(encoder, "encode", encode)
    return lengths


def test_a_long_utterance_s_partials_encode_only_its_end_and_leave_its_final_alone(encoded):
    data = to_pcm(samples(0.3, 2.72), samples(3.82, 7.15), samples(8.52, 11.05))
    events = list(load().stream(patiently(load(), data), PCM))
    partials = [event for event in events if isinstance(event, Partial)]
    assert partials[-1].end - partials[-1].start > 8
    assert len(encoded) > 20 and max(encoded[-15:]) < 150  # the whole of it has 480
    assert (
        jiwer.wer(
            " ".join(spoken(*SENTENCES)), " ".join(spoken(partials[-1].settled, partials[-1].tentative))
        )
        < 0.1
    )
    assert results(events) == results(load().stream([data], PCM))
    assert load()._recognizer.whisper.decoder.pool.used == 0


def test_nothing_is_encoded_before_a_new_stream_s_language_could_be_known(encoded):
    assert finals(load().stream(patiently(load(), pcm(0, 0.9)), PCM)) and not encoded
    assert list(load().stream(patiently(load(), pcm(0, 0.9)), PCM, TranscribeOptions(languages=("en",))))
    assert encoded


def test_the_full_window_s_partials_keep_nothing(encoded):
    events = load().stream(patiently(load(), pcm(0, 1.3)), PCM, TranscribeOptions(window="full"))
    assert any(isinstance(event, Partial) for event in events) and not encoded
