import numpy as np
import pytest

from foretell import HotWord, Word
from foretell.asr.segmenter import FRAME_SECONDS, Utterance
from foretell.asr.two_pass.lexicon import Lexicon
from foretell.asr.two_pass.merge import Comparison, is_beyond_doubt
from foretell.asr.two_pass.prompt import prompt_names
from foretell.asr.vad import FRAME

LEXICON = Lexicon(["da", "de", "en", "es", "et", "fr", "pt", "ru"])
SECONDS = 0.4  # of each word


def timed(text, confidence=0.9):
    """A `_` stands for the time of a word that was not written."""
    return [
        Word(word=word, start=i * SECONDS, end=(i + 1) * SECONDS, confidence=confidence)
        for i, word in enumerate(text.split())
        if word != "_"
    ]


def speech(words):
    voiced = np.ones(round(words * SECONDS / FRAME_SECONDS), dtype=bool)
    return Utterance(0, np.zeros(len(voiced) * FRAME, dtype=np.float32), voiced.astype(float), voiced)


def merged(whisper, parakeet, language="en", hot_words=(), confidence=0.9):
    utterance = speech(len(parakeet.split()))
    words, _ = Comparison(timed(whisper, confidence), timed(parakeet), utterance).merge(
        language, LEXICON, hot_words
    )
    assert [word.start for word in words] == sorted(word.start for word in words)
    return " ".join(word.word for word in words)


@pytest.mark.parametrize(
    ("whisper", "parakeet", "expected"),
    [
        ("The beach is near.", "The speech is here.", "The speech is here."),
        ("We met at noon.", "_ _ _ _", "We met at noon."),
        ("We met at noon.", "We met. _ _", "We met at noon."),
        ("And so the river rose.", "_ _ The river rose.", "And so the river rose."),
        ("We mat at noon by the bridge.", "We met _ _ _ _ bridge.", "We met at noon by the bridge."),
        ("Stop it now. Stop it now.", "_ _ _ Stop it now.", "Stop it now. Stop it now."),
        ("It cost twelve hundred dollars.", "It cost $1,200. _ _", "It cost $1,200."),
        ("Thank you. Goodbye.", "Thank you.", "Thank you."),  # no speech lies under the extra word
    ],
)
def test_whisper_fills_in_only_the_speech_that_parakeet_dropped(whisper, parakeet, expected):
    assert merged(whisper, parakeet) == expected


def test_a_stray_word_of_whispers_needs_confidence_and_a_phrase_does_not():
    assert merged("It is a fine.", "It is _ fine.", confidence=0.2) == "It is fine."
    assert merged("It is a very good day.", "It is _ _ _ day.", confidence=0.2) == "It is a very good day."


@pytest.mark.parametrize(
    ("language", "whisper", "parakeet", "expected"),
    [
        ("en", "Six.", "Seks.", "Six."),
        ("en", "Send it today.", "Сенд ит тудей.", "Send it today."),
        ("fr", "Je pense à parler un pneu.", "Je pense to parler un peu.", "Je pense à parler un peu."),
        ("de", "Das ist der Hund.", "That is the dog.", "Das ist der Hund."),
        ("en", "They will dye.", "They will die.", "They will die."),
        ("fr", "Voici Éric vert.", "Voici Eric Verde.", "Voici Eric Verde."),
        ("fr", "Il dit the end.", "Il dit the end.", "Il dit the end."),
        ("et", "Tere hommik.", "Tere hommikust.", "Tere hommikust."),
        ("et", "See om hea.", "See on hea.", "See on hea."),
        ("et", "Seda ma ei tea.", "That is what I know.", "Seda ma ei tea."),
    ],
)
def test_words_in_the_wrong_language_give_way_to_whispers(language, whisper, parakeet, expected):
    assert merged(whisper, parakeet, language) == expected


def test_a_hot_word_may_be_in_any_language():
    assert (
        merged("Écoute ze voice.", "Écoute the voice.", "fr", [HotWord("the voice")]) == "Écoute the voice."
    )


@pytest.mark.parametrize(
    ("language", "whisper", "parakeet", "expected"),
    [
        ("en", "_ Yes, _ we did. _", "Uh, yes, um, we did, uh.", "Yes, we did."),
        ("en", "Hmm.", "Hmm.", "Hmm."),
        ("en", "To the air.", "To the ER.", "To the ER."),
        ("de", "Im _ acht.", "Um äh acht.", "Um acht."),
        ("pt", "Só em dia.", "Só um dia.", "Só um dia."),
        ("fr", "_ Bon.", "Euh, bon.", "Bon."),
        ("en", "A 35mm _ lens.", "A 35 mm lens.", "A 35 mm lens."),
        ("en", "_ Yes, _ sure.", "Mm, yes, mm, sure.", "Yes, sure."),
        ("en", "Um...", "Uh.", ""),
        ("en", "We can do _ more.", "We can do m more.", "We can do more."),
        ("en", "It has end nodes.", "It has n nodes.", "It has n nodes."),
    ],
)
def test_fillers_are_left_out(language, whisper, parakeet, expected):
    assert merged(whisper, parakeet, language) == expected


def test_a_word_is_not_lost_because_parakeet_took_it_for_a_filler():
    assert merged("I saw a dog.", "I saw uh dog.") == "I saw a dog."
    assert merged("I saw a dogs.", "I saw uh dogs.", confidence=0.2) == "I saw dogs."
    assert merged("Oh.", "Uh.", confidence=0.2) == "Oh."
    assert merged("Ask Ohm today.", "Ask Um today.", hot_words=[HotWord("Um")]) == "Ask Um today."


@pytest.mark.parametrize("apostrophe", ["'", "\u2019"])
def test_a_prompts_contractions_are_not_names(apostrophe):
    prompt = "Well I'm sure that O'Neill couldn't, and I'll say he shouldn't.".replace("'", apostrophe)
    assert [word.text for word in prompt_names(prompt, "en", LEXICON)] == ["O'Neill"]


def test_a_prompts_names_are_its_rare_and_its_capitalised_words():
    prompt = "Nguyen met Ada at the IBM lab. The talk was on kubectl, GPT-4 and Ada's 12 notes. So I left."
    names = [word.text for word in prompt_names(prompt, "en", LEXICON)]
    assert set(names) == {"Nguyen", "Ada", "IBM", "kubectl", "GPT-4"}


def test_greek_takes_its_final_sigma_from_whisper():
    assert merged("Είναι καλός καιρός", "Είναι καλό καιρό.", "el") == "Είναι καλός καιρός."
    assert merged("Είναι καλώς κερός", "Είναι καλό καιρό.", "el") == "Είναι καλός καιρός."


@pytest.mark.parametrize(
    ("text", "language", "confidence", "expected"),
    [
        ("We met Eric Verde at noon.", "en", 0.98, True),
        ("We met Eric Verde at noon.", "en", 0.8, False),
        ("We met _ at noon.", "en", 0.98, False),
        ("We met at noon. _", "en", 0.98, False),
        ("We met n near noon.", "en", 0.98, False),
        ("At noon.", "en", 0.98, False),
        ("Je pense to parler un peu.", "fr", 0.98, False),
        ("Eu não sei o que fazer.", "es", 0.98, False),
        ("Ma ei tea mida teha.", "et", 0.98, False),
    ],
)
def test_only_confident_whole_text_in_the_language_goes_unchecked(text, language, confidence, expected):
    utterance = speech(len(text.split()))
    assert is_beyond_doubt(timed(text, confidence), utterance, language, LEXICON) == expected
