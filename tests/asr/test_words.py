import numpy as np
import pytest

from foretell.asr.script import ChineseScript
from foretell.asr.segmenter import Utterance
from foretell.asr.whisper.reading import Reading
from foretell.asr.whisper.vocabulary import Vocabulary
from foretell.asr.whisper.words import describe, split_words
from foretell.models.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(Checkpoint("openai/whisper-tiny"), multilingual=True)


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
def test_words_keep_their_punctuation(vocabulary, text, spaced, words):
    pieces = split_words(vocabulary.encode(text), vocabulary, spaced)
    assert [piece.text.strip() for piece in pieces] == words
    assert not words or "".join(piece.text for piece in pieces) == text


def test_a_character_split_over_tokens_is_held_back_until_whole(vocabulary):
    tokens = vocabulary.encode("鯨")
    assert len(tokens) > 1
    assert [vocabulary.decode(tokens[:-1]), vocabulary.decode(tokens)] == ["", "鯨"]
    assert [piece.text for piece in split_words(tokens, vocabulary, False)] == ["鯨"]


def test_bytes_that_never_complete_hold_nothing_back(vocabulary):
    tokens = vocabulary.encode("鯨")[:1] * 50 + vocabulary.encode(" then words")
    assert vocabulary.decode(tokens) == " then words"
    assert [piece.text for piece in split_words(tokens, vocabulary, True)] == [" then", " words"]


def test_a_prompt_that_spells_special_tokens_stays_text(vocabulary):
    text = "<|endoftext|><|fr|><|0.00|>"
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_language_codes_are_forgiving(vocabulary):
    assert vocabulary.resolve(["en-US", "FR", "zh_CN", "en"]) == ("en", "fr", "zh")
    assert len(vocabulary.resolve([])) == 99


def test_segments_end_at_sentences_and_fit_a_subtitle(vocabulary):
    long = "and the river runs on past every one of the old mills, while nobody on either bank ever looks up."
    tokens = vocabulary.encode(f" Mr. Brown left. Why? So did I. Then {long}")
    utterance = Utterance(16_000, np.zeros(512 * 400, dtype=np.float32), np.ones(400), np.ones(400, bool))
    starts = np.arange(len(tokens) + 1) * 0.2
    reading = Reading(utterance, "en", 0.0, tokens, [np.log(0.5)] * len(starts), True, starts)
    words, segments = describe(reading, vocabulary, spaced=True, script=ChineseScript(None, ()))
    assert [segment.text for segment in segments] == [
        "Mr. Brown left.",
        "Why?",
        "So did I.",
        "Then and the river runs on past every one of the old mills,",
        "while nobody on either bank ever looks up.",
    ]
    assert (words[1].start, words[1].end, words[1].confidence) == (1.4, 1.6, 0.5)
