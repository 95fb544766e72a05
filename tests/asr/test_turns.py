import numpy as np
import pytest

from foretell import Word
from foretell.asr.segmenter import Utterance
from foretell.asr.turns import breaks_off, is_unfinished, speech_start
from foretell.asr.vad import FRAME

UNFINISHED = {
    "en": "What I'm having is.|I'd like to book a.|It rained, and.|Send it to.|My number is five|So.|"
    "Right. Well.|I think, um.|It was really...|First of all,|WHAT I AM HAVING IS|And then I.",
    "de": "Ich hätte gern einen.|Das ist gut, aber.",
    "fr": "Je voudrais une.|C'est, euh.",
    "zh": "我想去北京但是。",
}
FINISHED = {
    "en": "What is it for?|Yes, it is.|Turn it on.|I think so.|Let's take plan A.|Okay.|Not now.|"
    'He said "go home."|THE DOOR IS OPEN|It costs $5.|♪',
    "de": "Ruf mich an.|Ich schlafe gleich ein.",
    "fr": "Il y en a.",
    "zh": "我想去北京",
}


@pytest.mark.parametrize(("texts", "expected"), [(UNFINISHED, True), (FINISHED, False)])
def test_the_last_words_and_marks_tell_an_unfinished_sentence(texts, expected):
    for language, joined in texts.items():
        assert [text for text in joined.split("|") if is_unfinished(text, language) != expected] == []


def test_speech_starts_once_the_detector_has_stayed_sure():
    def start(*probabilities):
        probs = np.array(probabilities)
        return speech_start(Utterance(16000, np.zeros(len(probs) * FRAME), probs, probs > 0.5))

    assert start(0, 0, 0.6, 0.9, 0.9, 0.9, 0.9, 1, 1) == pytest.approx(1 + 7 * 0.032)
    assert start(*[0.9, 0.9, 0.1] * 9) is start(*[0.7] * 30) is None


@pytest.mark.parametrize(
    ("last", "confidence", "first_pass", "expected"),
    [("um", 1, "It is.", True), ("same.", 0.3, "It is the", True), ("Smith.", 0.3, "It is Smyth.", False)],
)
def test_two_passes_notice_what_their_text_hides(last, confidence, first_pass, expected):
    assert breaks_off(Word(word=last, start=0, end=1, confidence=confidence), first_pass, "en") == expected
