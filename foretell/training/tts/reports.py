"""The text that the shipped voice is trained on: a grammar of status reports."""

import random
import re
import zlib
from collections.abc import Iterator
from itertools import islice

from foretell.tts.text import normalize_text
from foretell.tts.voice import split_words

CHOICES = {
    "thing": "battery door window pump motor camera robot sensor light fan tank server train printer",
    "things": "boxes alarms people messages tasks errors",
    "place": "kitchen garage office basement garden",
    "side": "left right front back",
    "state": "open closed ready busy hot cold full empty on off running stopped",
    "unit": "percent degrees volts meters",
    "span": "seconds minutes hours",
    "reading": "temperature level speed",
    "verb": "start stop open close",
    "order": "check start stop open close",
    "day": "today tomorrow",
}
_FORMS = (
    "The <thing> is <state>",
    "The <side> <thing> is <state>",
    "The <place> <thing> is not <state>",
    "The <thing> in the <place> is <state>",
    "The <thing> is <state> and the <thing> is <state>",
    "<thing> <count> is now <state>",
    "<thing> <count> is in the <place>",
    "The <thing> is at <amount> <unit>",
    "The <reading> is <amount> <unit>",
    "The <place> <reading> is now <amount>",
    "There are <count> <things> in the <place>",
    "You have <count> <things> and <count> <things>",
    "There are no <things> in the <place> <day>",
    "The <thing> will <verb> at <time>",
    "The <thing> will <verb> in <count> <span>",
    "The <thing> was <state> <count> <span> ago",
    "It is <time>",
    "Please <order> the <side> <thing>",
    "Please <order> the <thing> at <time> <day>",
    "Please go to the <place> in <count> <span>",
)
OPENINGS = ("Warning", "Hello", "Good morning", "Yes", "No", "Thank you")
SPOKEN_FORMS = [re.sub("<(count|amount|time)>", "<number>", form.lower()) for form in (*_FORMS, *OPENINGS)]

_TEST_EVERY = 8  # one report in so many, chosen by its hash, is never trained on
_OPENING_EVERY = 40
_JUMBLED, _MAX_JUMBLED_WORDS = 0.25, 7  # phrases of random words, which make the voice read its prompt


def sample_reports(count: int, seed: int, *, unseen: bool = False) -> list[str]:
    """Distinct reports. The `unseen` ones are the test set, which shares none with the others."""
    return list(islice(_reports(seed, unseen), count))


def training_phrases(count: int) -> list[list[str]]:
    """Each phrase's words. A longer list starts with the shorter one, so cached speech stays valid."""
    rng, reports, phrases = random.Random(0), _reports(0, unseen=False), []
    words = sorted({word for text in [*sample_reports(1000, 0), *OPENINGS] for word in spoken_words(text)})
    for number in range(1, count + 1):
        if number % _OPENING_EVERY == 0:
            phrases.append(spoken_words(OPENINGS[number // _OPENING_EVERY % len(OPENINGS)]))
        elif rng.random() < _JUMBLED:
            phrases.append(rng.choices(words, k=rng.randint(1, _MAX_JUMBLED_WORDS)))
        else:
            phrases.append(spoken_words(next(reports)))
    return phrases


def spoken_words(text: str) -> list[str]:
    return split_words(normalize_text(text))


def _reports(seed: int, unseen: bool) -> Iterator[str]:
    rng, given = random.Random(seed), set[str]()
    while True:
        text = re.sub(r"<(\w+)>", lambda match: _fill(match[1], rng), rng.choice(_FORMS))
        text = f"{text[0].upper()}{text[1:]}."
        if text not in given and (zlib.crc32(text.encode()) % _TEST_EVERY == 0) == unseen:
            given.add(text)
            yield text


def _fill(kind: str, rng: random.Random) -> str:
    pick, share = rng.randrange, rng.random()
    if kind == "count":
        return str(pick(2, 20) if share < 0.55 else pick(20, 100))
    if kind == "time":
        minute = 0 if share < 0.25 else pick(1, 10) if share < 0.4 else pick(10, 60)
        return f"{pick(1, 13)}:{minute:02}{rng.choice(('', '', ' am', ' pm'))}"
    if kind == "amount":
        whole, fraction = str(pick(100)), f"{pick(20)}.{pick(10)}"
        large = str(pick(100, 1000)), str(pick(10, 100) * 100)
        return rng.choice((whole, whole, fraction, f"-{pick(1, 30)}", *large))
    return rng.choice(CHOICES[kind].split())
