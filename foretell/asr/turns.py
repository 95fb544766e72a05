"""Turn-taking: when speech has surely started, and whether the words before a pause are finished."""

import re

import numpy as np

from foretell.api.events import Word
from foretell.api.options import SAMPLE_RATE
from foretell.asr.recognizer import RecognitionResult
from foretell.asr.segmenter import Utterance
from foretell.asr.two_pass.fillers import is_filler
from foretell.asr.vad import FRAME

# Speech has started once the voice detector's mean over these frames (0.16 s) reaches this probability.
_START_FRAMES, _START_PROBABILITY = 5, 0.8
_SURE = 0.7  # the confidence in a last word that was really said

_WORD = re.compile(r"\w+(?:['\u2019-]\w+)*")
_TRAILS_OFF = re.compile(r"(?:[,;:\u2013—、،\uff0c…-]|\.\.)$")
_CLOSERS = " \"'”»」)"

# Words that end no sentence, and words that end only a question or a short answer ("Yes, it is").
_OPEN_WORDS = {
    "en": (
        "a an the my your our their its every very and but or nor because although whereas unless if whether"
        " whose than i'm i've i'll i'd we're we've we'll you're you've they're it's that's there's let's"
        " which gonna wanna",
        "of to for with from at into onto as between is are was were am be been has have had will would"
        " could should i we they he she",
    ),
    "de": (
        "und aber sondern denn weil dass wenn ob obwohl den dem des eine einen einem einer im ins am beim vom"
        " zum zur für von",
        "oder",
    ),
    "es": (
        "y e o pero porque aunque que cuando si el la los las un una unos unas mi tu su sus al del de con en"
        " para por sin a muy",
        "es",
    ),
    "fr": (
        "et mais ou car parce que lorsque dont le la les une des du de au aux à dans sur chez mon ma mes ton"
        " ta tes sa ses notre votre je très c'est",
        "qui avec pour",
    ),
    "it": ("e ed o ma che se il lo la i gli le un una di a da in con per del della al alla nel nella", "è"),
    "nl": ("en maar of want omdat de een mijn onze naar", "van met"),
    "pt": ("e ou mas porque que se o a os as um uma de do da dos das em no na com para pelo pela ao", "é"),
}
_OPEN_ENDINGS = {
    "zh": ("但是", "因为", "因為", "所以", "如果", "而且", "或者", "然后", "然後", "就是", "还有", "還有"),
    "ja": ("そして", "でも", "それで", "えーと", "あの", "を", "は", "が"),
}
_OPENERS = frozenset({"so", "well", "then", "now", "like", "also", "actually", "basically"})
"""An English clause that is only one of these has more to come."""
_SUBJECTS = frozenset({"i", "you", "he", "she", "it", "we", "they", "there", "that"})
_PREPOSITIONS = frozenset({"of", "to", "for", "with", "from", "at", "into", "onto", "as", "between"})


def speech_start(utterance: Utterance) -> float | None:
    """The time in the stream by which the utterance was surely speech, if it has been yet."""
    sums = np.convolve(utterance.speech_probs, np.ones(_START_FRAMES))[: len(utterance.speech_probs)]
    sure = np.flatnonzero(sums >= _START_PROBABILITY * _START_FRAMES)
    return (utterance.start + (int(sure[0]) + 1) * FRAME) / SAMPLE_RATE if len(sure) else None


def sounds_unfinished(result: RecognitionResult, translated: bool) -> bool:
    """Whether a speaker who pauses after this is likely to go on."""
    if not result.segments:
        return False
    last = result.segments[-1]
    language = "en" if translated or last.language == "und" else last.language
    return result.broke_off or is_unfinished(last.text, language)


def breaks_off(last: Word, first_pass: str, language: str) -> bool:
    """Whether Parakeet's last word is a filler, or an ending that it made up for half a sentence."""
    return is_filler(last.word, language) or (last.confidence < _SURE and is_unfinished(first_pass, language))


def is_unfinished(text: str, language: str) -> bool:
    """Recognizers often put a full stop after half a sentence, so its last words count too."""
    text = text.rstrip(_CLOSERS)
    if not (words := _WORD.findall(text.lower().replace("\u2019", "'"))):
        return False
    # A missing stop means nothing from a model that writes one case, or in a script that has none.
    has_no_stop = text[-1].isalnum() and text not in (text.lower(), text.upper())
    if has_no_stop or _TRAILS_OFF.search(text) or is_filler(words[-1], language):
        return True
    if text[-1] in "?!\uff1f\uff01":
        return False
    if words[-1].endswith(_OPEN_ENDINGS.get(language, ())):
        return True
    always, mostly = (each.split() for each in _OPEN_WORDS.get(language, ("", "")))
    is_letter = bool(re.search(r"[a-z] [A-HJ-Z]\.$", text))  # as in "plan A."
    is_short_answer = len(words) > 1 and words[-2] in _SUBJECTS and words[-1] not in _PREPOSITIONS
    is_opener = language == "en" and re.split(r"[.,?!] ", text.lower())[-1].rstrip(".") in _OPENERS
    return not is_letter and (
        is_opener or words[-1] in always or (words[-1] in mostly and not is_short_answer)
    )
