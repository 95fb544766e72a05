"""The shipped voice's domain: status reports, with numbers, times and objects."""

import random
import re
import zlib
from collections.abc import Iterator
from itertools import islice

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

_SET_ASIDE = 8  # one report in so many, by its hash, is never trained on


def reports(seed: int, *, unseen: bool = False) -> Iterator[str]:
    """Without end or repeats. The `unseen` ones are for measuring, and share none with the others."""
    generator, given = random.Random(seed), set[str]()
    while True:
        text = re.sub(r"<(\w+)>", lambda match: _fill(match[1], generator), generator.choice(_FORMS))
        text = f"{text[0].upper()}{text[1:]}."
        if text not in given and (zlib.crc32(text.encode()) % _SET_ASIDE == 0) == unseen:
            given.add(text)
            yield text


def take(count: int, seed: int, *, unseen: bool = False) -> list[str]:
    return list(islice(reports(seed, unseen=unseen), count))


def forms() -> list[str]:
    """As they are spoken, with every kind of number as `<number>`."""
    return [re.sub("<(count|amount|time)>", "<number>", form.lower()) for form in (*_FORMS, *OPENINGS)]


def _fill(kind: str, generator: random.Random) -> str:
    pick, share = generator.randrange, generator.random()
    if kind == "count":
        return str(pick(2, 20) if share < 0.55 else pick(20, 100))
    if kind == "time":
        minute = 0 if share < 0.25 else pick(1, 10) if share < 0.4 else pick(10, 60)
        return f"{pick(1, 13)}:{minute:02}{generator.choice(('', '', ' am', ' pm'))}"
    if kind == "amount":
        whole, fraction = str(pick(100)), f"{pick(20)}.{pick(10)}"
        large = str(pick(100, 1000)), str(pick(10, 100) * 100)
        return generator.choice((whole, whole, fraction, f"-{pick(1, 30)}", *large))
    return generator.choice(CHOICES[kind].split())
