"""Whisper's beam search, with hot words and with a language model."""

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from foretell import HotWord, OptionError, TranscribeOptions
from foretell.asr.whisper import decoding
from tests.speech import LANGUAGE_MODEL, PCM, SENTENCES, finals, load, noise, pcm, samples, silence, spoken

CLIP = samples(3.4, 7.6)
TINY = "openai/whisper-tiny"


def test_each_beam_has_the_probability_that_transformers_gives_its_text(monkeypatch):
    search, seen = decoding.beam_search, []

    def watched(*arguments):
        seen.extend((yield from search(*arguments)))
        return seen

    monkeypatch.setattr(decoding, "beam_search", watched)
    options = TranscribeOptions(beam=5, window="full", languages=("en",))
    assert spoken(load(TINY, "fp32").transcribe(CLIP, options).text) == spoken(SENTENCES[1])
    assert len({tuple(found.tokens) for found in seen}) == 5

    model, processor = (
        WhisperForConditionalGeneration.from_pretrained(TINY),
        WhisperProcessor.from_pretrained(TINY),
    )
    with torch.inference_mode():
        heard = model.model.encoder(processor(CLIP, sampling_rate=16000, return_tensors="pt").input_features)
        for found in seen:
            inputs = torch.tensor([[50258, 50259, 50359, 50363, *found.tokens[:-1]]])
            logits = model(encoder_outputs=heard, decoder_input_ids=inputs).logits[0, 3:, :50258]
            logits[:, [t for t in model.generation_config.suppress_tokens if t < 50257]] = -torch.inf
            logits[0, [220, 50257]] = -torch.inf
            wanted = logits.log_softmax(1)[range(len(logits)), found.tokens]
            assert found.logprobs == pytest.approx(wanted.tolist(), abs=0.02)


def test_a_search_that_outgrows_its_rows_is_repeated_with_more(monkeypatch):
    def transcribe():
        return load(TINY).transcribe(CLIP, TranscribeOptions(hot_words=(HotWord("Greenfields"),))).text

    expected = transcribe()
    monkeypatch.setattr(decoding, "rows_per_beam", lambda *arguments: (8, 100))
    assert transcribe() == expected != load(TINY).transcribe(CLIP).text


@pytest.mark.parametrize("live", [False, True])
def test_a_hot_word_is_written_where_it_sounds_right_and_nowhere_else(live):
    options = TranscribeOptions(hot_words=(HotWord("Greenfields"), HotWord("Kubernetes")), words=True)
    (final,) = finals(load().stream([pcm(3.4, 7.6)], PCM, options, live=live))
    assert spoken(final.text) == spoken(SENTENCES[1].replace("green fields", "Greenfields"))
    assert "hot_words" in final.stats.lossy
    word = next(word for word in final.words if word.word == "Greenfields")
    assert (word.start, word.end) == pytest.approx((1.9, 2.6), abs=0.35)


def test_the_weight_decides():
    def text(weight):
        return (
            load()
            .transcribe(samples(0, 3.2), TranscribeOptions(hot_words=(HotWord("mourning", weight),)))
            .text
        )

    assert [word in text(weight) for weight, word in ((0, "morning"), (0.1, "morning"), (4, "ourning"))] == [
        True
    ] * 3


def test_a_heavy_hot_word_is_not_added_where_nothing_was_said():
    options = TranscribeOptions(hot_words=(HotWord("Kubernetes", 10),))
    assert len(load().transcribe(samples(0, 3.2), options).text) < 1.4 * len(SENTENCES[0])


def test_hot_words_are_never_invented_in_silence_or_noise():
    options = TranscribeOptions(hot_words=(HotWord("Foretell", 10), HotWord("thank you", 10)))
    assert [load().transcribe(audio, options).text for audio in (silence(5), noise(0), noise(3))] == [""] * 3


def test_a_long_prompt_and_many_hot_words_fit_the_decoder():
    prompt = " ".join(f"Carriage {number} is full." for number in range(150))
    words = tuple(HotWord(f"Platform {number}") for number in range(300))
    options = TranscribeOptions(prompt=prompt, hot_words=words, beam=12, window="full")
    assert spoken(load(TINY).transcribe(samples(0, 3.2), options).text) == spoken(SENTENCES[0])
    assert load(TINY)._recognizer.whisper.decoder.pool.used == 0


@pytest.mark.parametrize("options", [{"beam": 13}, {"beam": 1, "hot_words": (HotWord("Foretell"),)}])
def test_a_search_that_cannot_be_made_is_refused(options):
    with pytest.raises(OptionError, match="beam"):
        load().transcribe(CLIP, TranscribeOptions(**options))


def test_a_hot_word_that_whisper_never_writes_is_refused():
    with pytest.raises(OptionError, match="never writes the '#' in 'C#'"):
        load(TINY).transcribe(CLIP, TranscribeOptions(hot_words=(HotWord("C#"),)))


def test_a_hot_word_needs_no_space_before_it_in_a_script_that_has_none():
    tokenizer = load(TINY)._recognizer.whisper.tokenizer
    spelled = [
        {*map(tokenizer.decode, tokenizer.encode_variants(word, ()))} for word in ("東京", "kube  ray")
    ]
    assert spelled == [{"東京", " 東京"}, {" kube ray", " Kube ray"}]


def test_a_search_keeps_what_was_really_said_twice():
    twice = np.concatenate([samples(3.7, 7.4)] * 2)
    assert spoken(load().transcribe(twice, TranscribeOptions(beam=4)).text) == spoken(SENTENCES[1]) * 2


def test_a_language_model_chooses_among_the_beams():
    transcriber = load(TINY, language_model=LANGUAGE_MODEL)
    fused = finals(transcriber.stream([pcm()], PCM, TranscribeOptions(fusion_seconds=600)))
    assert [spoken(final.text) for final in fused] == [spoken(sentence) for sentence in SENTENCES]
    assert all("fusion" in final.stats.lossy for final in fused)
    assert transcriber.transcribe(CLIP, TranscribeOptions(fusion_seconds=0)).stats.lossy == ("fitted_window",)
