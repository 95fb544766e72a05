"""Weighing one utterance's detection against the stream's languages."""

import pytest

from foretell import Final, Stats
from foretell.asr.language import Detection, language_prior


def final(language, confidence=0.9, seconds=4.0):
    return Final(
        text="text",
        language=language,
        start=0,
        end=seconds,
        confidence=confidence,
        segments=(),
        words=(),
        stats=Stats(),
    )


def chosen(probabilities, finals, seconds=2.0, upcoming=None):
    return Detection(probabilities, seconds, 0.0).rank(language_prior(finals, upcoming))[0][0]


DOUBTFUL = {"el": 0.4, "it": 0.3, "pt": 0.28, "es": 0.02}


def test_with_no_history_the_detection_stands():
    assert chosen(DOUBTFUL, []) == "el"


def test_a_doubtful_detection_keeps_the_language_of_the_stream():
    assert chosen(DOUBTFUL, [final("es")] * 2) == "es"


def test_a_clear_detection_changes_it():
    assert chosen({"de": 0.97, "es": 0.03}, [final("es")] * 8) == "de"


def test_a_very_short_sound_is_never_clear():
    assert chosen({"en": 0.97, "es": 0.03}, [final("es")] * 8, seconds=0.3) == "es"


@pytest.mark.parametrize("mistake", [final("el", confidence=0.3), final("el", seconds=0.5)])
def test_an_unsure_or_short_final_counts_for_little(mistake):
    assert chosen(DOUBTFUL, [final("es"), final("es"), mistake]) == "es"


def test_the_next_utterance_of_a_file_decides_a_doubtful_first_one():
    assert chosen(DOUBTFUL, [], upcoming=Detection({"es": 0.99, "el": 0.01}, 3.0, 0.0)) == "es"
