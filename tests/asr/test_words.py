import numpy as np
import pytest

from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.result import DecodingResult
from foretell.asr.whisper.timing import timed_words
from foretell.asr.whisper.tokenizer import WhisperTokenizer
from foretell.models.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def tokenizer():
    return WhisperTokenizer(Checkpoint("openai/whisper-tiny"), multilingual=True)


@pytest.mark.parametrize(
    ("text", "spaced", "words"),
    [
        (' He said, "well-known things."', True, ["He", "said,", '"well-known', 'things."']),
        (" ¿Qué tal? Où es-tu ?", True, ["¿Qué", "tal?", "Où", "es-tu ?"]),
        (" Ah ! Tu viens ? Oui", True, ["Ah !", "Tu", "viens ?", "Oui"]),
        (" I owe $ 5 - sorry", True, ["I", "owe", "$ 5", "- sorry"]),
        ("猫と犬、Foretell。", False, ["猫", "と", "犬、", "Foretell。"]),
        (" ...", True, []),
    ],
)
def test_words_keep_their_punctuation(tokenizer, text, spaced, words):
    spans = tokenizer.split_words(tokenizer.encode(text), spaced)
    assert [span.text.strip() for span in spans] == words
    assert not words or "".join(span.text for span in spans) == text


def test_a_character_split_over_tokens_is_held_back_until_whole(tokenizer):
    tokens = tokenizer.encode("鯨")
    assert len(tokens) > 1
    assert [tokenizer.decode(tokens[:-1]), tokenizer.decode(tokens)] == ["", "鯨"]
    assert [span.text for span in tokenizer.split_words(tokens, False)] == ["鯨"]


def test_bytes_that_never_complete_hold_nothing_back(tokenizer):
    tokens = tokenizer.encode("鯨")[:1] * 50 + tokenizer.encode(" then words")
    assert tokenizer.decode(tokens) == " then words"
    assert [span.text for span in tokenizer.split_words(tokens, True)] == [" then", " words"]


def test_a_prompt_that_spells_special_tokens_stays_text(tokenizer):
    text = "<|endoftext|><|fr|><|0.00|>"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_language_codes_are_forgiving(tokenizer):
    assert tokenizer.resolve_languages(["en-US", "FR", "zh_CN", "en"]) == ("en", "fr", "zh")
    assert len(tokenizer.resolve_languages([])) == 99


def test_segments_end_at_sentences_and_fit_a_subtitle(tokenizer):
    long = "and the river runs on past every one of the old mills, while nobody on either bank ever looks up."
    tokens = tokenizer.encode(f" Mr. Brown left. Why? So did I. Then {long}")
    utterance = Utterance(16_000, np.zeros(512 * 400, dtype=np.float32), np.ones(400), np.ones(400, bool))
    starts = np.arange(len(tokens) + 1) * 0.2
    result = DecodingResult(utterance, "en", 0.0, tokens, [np.log(0.5)] * len(starts), True, starts)
    words, segments = timed_words(result, tokenizer.split_words(tokens, spaced=True))
    assert [segment.text for segment in segments] == [
        "Mr. Brown left.",
        "Why?",
        "So did I.",
        "Then and the river runs on past every one of the old mills,",
        "while nobody on either bank ever looks up.",
    ]
    assert (words[1].start, words[1].end, words[1].confidence) == (1.4, 1.6, 0.5)
