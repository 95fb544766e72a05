"""Writing out English numbers, dates, money, signs and abbreviations. The order of the rules matters."""

import re
from collections.abc import Callable
from re import Match

from num2words import num2words

from foretell.tts.quantities import name_units

_MAX_DIGITS = 12  # a longer number is read digit by digit
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_YEAR, _DAY = r"(?:1[1-9]|20)\d\d", r"(?:0?[1-9]|[12]\d|3[01])"
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTH = "|".join([*_MONTHS, "Sept", *(month[:3] for month in _MONTHS)])
_MONEY = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "¥": ("yen", "yen", "sen", "sen"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "t": "trillion"}
_SCALE = r" (?:thousand|[mb]illion|trillion)\b|(?:[kKmMBT]|bn)\b"
_SIGNS = {
    **{"%": "percent", "&": "and", "+": "plus", "=": "equals", "@": "at", "/": "slash", "°": "degrees"},
    **{"×": "times", "÷": "divided by", "±": "plus or minus", "≈": "about", "→": "to", "¢": "cents"},  # noqa: RUF001
    **{"<": "less than", ">": "greater than", "≤": "at most", "≥": "at least", "≠": "is not"},
    **{"§": "section", "π": "pi", "√": "the square root of", "∞": "infinity"},
}
_ABBREVIATIONS = {
    **{"Mr": "Mister", "Mrs": "Missus", "Ms": "Miz", "Dr": "Doctor", "Prof": "Professor", "St": "Saint"},
    **{"Rev": "Reverend", "Gen": "General", "Sen": "Senator", "Gov": "Governor", "Capt": "Captain"},
    **{"Lt": "Lieutenant", "Sgt": "Sergeant", "Mt": "Mount", "Jr": "Junior", "Sr": "Senior"},
    **{"Ave": "Avenue", "Rd": "Road", "Blvd": "Boulevard", "Inc": "Incorporated", "Ltd": "Limited"},
    **{"Corp": "Corporation", "Fig": "Figure", "Vol": "Volume", "vs": "versus", "etc": "et cetera"},
    **{"e.g": "for example", "i.e": "that is", "approx": "approximately", "Ph.D": "P-H-D"},
}
_ROMAN = r"(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXL])\b"
_NUMBERED = "War|Chapter|Part|Act|Scene|Volume|Book|Section|Article|Title|Phase|Stage|Type|Class|Episode|Bowl"
_MONARCHS = (
    "Alexander|Benedict|Catherine|Charles|Edward|Elizabeth|Frederick|George|Henry|James|John|Leo|Louis|Mary"
    "|Napoleon|Nicholas|Paul|Peter|Philip|Pius|Ramesses|Richard|Wilhelm|William"
)


def spell_out(text: str) -> str:
    for pattern, words in _RULES:
        text = re.sub(pattern, words, text)
    return text


def _integer(number: int | str, kind: str = "cardinal") -> str:
    return str(num2words(int(number), to=kind)).replace(",", "")


def _digits(digits: str) -> str:
    return " ".join(map(_integer, digits))


def _number(written: str) -> str:
    whole, _, fraction = written.replace(",", "").partition(".")
    by_digit = len(whole) > _MAX_DIGITS or (len(whole) > 1 and int(whole[0]) == 0)
    words = _digits(whole) if by_digit else _integer(whole)
    return f"{words} point {_digits(fraction)}" if fraction else words


def _roman(numeral: str) -> int:
    values = [{"I": 1, "V": 5, "X": 10, "L": 50}[letter] for letter in numeral]
    return sum(
        -value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True)
    )


def _time(match: Match[str]) -> str:
    hour, minute = int(match[1]), int(match[2])
    if minute:
        return f"{_integer(hour)} {'oh ' * (minute < 10)}{_integer(minute)}"
    if re.match(r" [AP]-M\b", match.string[match.end() :]):
        return _integer(hour)
    return _integer(hour) + (" o'clock" if 1 <= hour <= 12 else " hundred")


def _date(year: str, month: str, day: str) -> str:
    if int(month) > len(_MONTHS):  # The day came first.
        month, day = day, month
    if int(month) > len(_MONTHS):
        return f"{day} {month} {year}"
    return f"{_MONTHS[int(month) - 1]} {_integer(day, 'ordinal')}, {_integer(year, 'year')}"


def _month(name: str) -> str:
    return next(month for month in _MONTHS if month.startswith(name))


def _scale(written: str | None) -> str:
    return written if written and written[0] == " " else f" {_SCALES[written[0].lower()]}" if written else ""


def _money(match: Match[str]) -> str:
    (unit, units, cent, cents), amount = _MONEY[match[1]], match[2]
    whole, _, fraction = amount.partition(".")
    if len(fraction) != 2 or match[3]:
        return f" {_number(amount)}{_scale(match[3])} {unit if amount == '1' and not match[3] else units} "
    large = f"{_number(whole)} {unit if whole == '1' else units}"
    small = f"{_integer(fraction)} {cent if int(fraction) == 1 else cents}"
    return f" {large if not int(fraction) else small if whole == '0' else f'{large} and {small}'} "


def _fraction(match: Match[str]) -> str:
    whole, above, below = match[1], int(match[2]), int(match[3])
    if above >= below:
        return match[0]
    part = {2: "half", 4: "quarter"}.get(below) or _integer(below, "ordinal")
    return f"{f'{whole} and ' if whole else ''}{_integer(above)} {part}{'s' * (above > 1)}"


def _year(match: Match[str]) -> str:
    """Four digits are a year unless they are round or count something, as in "1250 boxes"."""
    year, before, after = int(match[0]), match.string[: match.start()], match.string[match.end() :]
    counts = re.match(r" (?!was\b|is\b|has\b|as\b|his\b)(?:[a-z]+s|people|feet|percent)\b", after)
    dated = re.search(r"(?i)\b(?:in|since|until|year) $", before)
    is_year = 1900 < year < 2100 or (not counts and (dated or year % 100))
    return _integer(year, "year") if is_year else match[0]


def _abbreviation(match: Match[str]) -> str:
    before, after = match.string[: match.start()], match.string[match.end() :]
    is_street = re.search(r"\b(?:[A-Z][\w']+|\d+\w\w) $", before) and not re.match(r" [A-Z]", after)
    streets = {"Dr": "Drive", "St": "Street"} if is_street else {}
    return (_ABBREVIATIONS | streets)[match[1]] + "." * (not after)


_RULES: list[tuple[str, str | Callable[[Match[str]], str]]] = [
    # Roman numerals, and then capitals, which the phonemizer would spell: "IT" and "US".
    (
        rf"\b({_NUMBERED}|WW) ?({_ROMAN})(?!')",
        lambda m: f"{m[1].replace('WW', 'World War')} {_integer(_roman(m[2]))}",
    ),
    (
        rf"\b({_MONARCHS}) (?!I (?!of\b)|I'[^s]|[IVXL]\. [A-Z])({_ROMAN})",
        lambda m: f"{m[1]} the {_integer(_roman(m[2]), 'ordinal')}",
    ),
    (rf"\b(?=[IVX]{{2}})(?!IV\b|XX+L?\b|XL\b){_ROMAN}", lambda m: _integer(_roman(m[0]))),
    (r"^[^a-z]*[A-Z] [A-Z][^a-z]*$|\b(?:[A-Z']+,? ){3,}[A-Z']+\b", lambda m: m[0].lower()),
    # Addresses and abbreviations
    (r"(?<=\w\w)\.(?=[a-z]{2})|(?<=\w)\.(?=(?:com|org|net)\b|[\w.]+@)", " dot "),
    (rf"\b({'|'.join(map(re.escape, _ABBREVIATIONS))})\.", _abbreviation),
    (r"\bvs\b", "versus"),
    (r"(?i)\bno\. ?(?=\d)|#(?=\d)", "number "),
    (r"\b([CF])#", r"\1 sharp"),
    (r"(?i)(?<=\d) ?([ap])(?:m\b|\.m\b(?:\.(?!$))?)", lambda m: f" {m[1].upper()}-M"),
    (r"\b(?:[A-Z]\.){2,}", lambda m: "-".join(m[0][::2]) + "." * (m.end() == len(m.string))),
    (r"\b([A-HJ-Z])\.(?= [A-Z])", r"\1"),
    (r"(?<=[a-z] )A(?=[ ,.;:!?]|$)", "eh"),  # "Plan A" has the letter's name, and not the article.
    (r"\band/or\b", "and or"),
    (r"\b24/7\b", "24 7"),
    # Dates and times
    (rf"\b({_YEAR})-([01]\d)-({_DAY})\b", lambda m: _date(m[1], m[2], m[3])),
    (rf"\b({_DAY})/({_DAY})/({_YEAR})\b", lambda m: _date(m[3], m[1], m[2])),
    (
        rf"\b({_MONTH})\.? ({_DAY})(?:st|nd|rd|th)?\b(?![.,:]\d)",
        lambda m: f"{_month(m[1])} {_integer(m[2], 'ordinal')}",
    ),
    (rf"\b({_MONTH})\.(?= \d)", lambda m: _month(m[1])),
    (r"(:\d\d|[AP]-M) ?- ?(?=\d)", r"\1 to "),
    (r"(?<![\d:])([01]?\d|2[0-3]):([0-5]\d)(?!\d|:\d)", _time),
    # Telephone numbers, digit by digit with a pause after each group
    (
        r"\+\d{1,3}(?:[ .-]?\(?\d{2,4}\)?){3,5}(?!\d)"
        r"|(?<![\w.$-])(?:1[ -])?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}\b"
        r"|(?<![\w.$-])(?!\d\d0-\d\d[05]0)\d{3}-\d{4}\b",
        lambda m: "plus " * (m[0][0] == "+") + ", ".join(map(_digits, re.findall(r"\d+", m[0]))),
    ),
    (r"(?i)\b(call|dial) (911|999|112)\b", lambda m: f"{m[1]} {_digits(m[2])}"),
    # Amounts
    (r"(?<![\w.,%)])-(?=[$€£¥₹]?\.?\d)", " minus "),
    (rf"([$€£¥₹])({_NUMBER})-\1?({_NUMBER})", r"\2 to \1\3"),
    (r"(?<=[\dkMB])/(?=(?:hour|day|week|month|year)\b)", " per "),
    (rf"([$€£¥₹]) ?({_NUMBER})({_SCALE})?", _money),
    (rf"(?<![\w^])({_NUMBER}) ?([$€£¥₹])", lambda m: f"{m[1]} {_MONEY[m[2]][m[1] != '1']}"),
    (
        r"(?:\b(?=\d{4})|'|(?<=[Tt]he )|(?<=his )|(?<=her )|(?<=their ))((?:1\d|20)?\d0)'?s\b",
        lambda m: re.sub("y$", "ie", _integer(m[1], "year")) + "s",
    ),
    (r"(?<![\d.-])(\d+(?:\.\d+)?%?)-(?=\d+(?![\d-]))", r"\1 to "),
    (r"(?<=\d) - (?=\d)", lambda m: " minus " if "=" in m.string else " to "),
    (r".+", lambda m: name_units(m[0], "en")),
    (r"(?<![\d/.])(?:(\d{1,3}) )?([1-9])/(10|16|[2-9])(?![\d/])", _fraction),
    (r"\b(\d+(?:\.\d+)?)([kMB])\b(?<!\b\dB)", lambda m: m[1] + _scale(m[2])),
    (r"(?<=\d) ?x ?(?=\d)|(?<=\d)x\b", " times "),
    (r"\^([23])\b", lambda m: " squared" if m[1] == "2" else " cubed"),
    (r"\^(-?)(?=\w)", lambda m: " to the power of " + "minus " * len(m[1])),
    (r"~ ?(?=\w)", "about "),
    # Plain numbers and signs
    (r"\b(\d{1,9})(?:st|nd|rd|th)\b", lambda m: _integer(m[1], "ordinal")),
    (rf"(?<![\w.,]){_YEAR}(?![\w%]|[.,]\d)", _year),
    (r"(?<![\w.])\.(\d+)", lambda m: f" point {_digits(m[1])} "),
    (r"\d+(?:\.\d+){2,}", lambda m: f" {' point '.join(map(_number, m[0].split('.')))} "),
    (r"(?<=\w)-(?=\d)|(?<=\d)[-:](?=\w)", " "),
    (_NUMBER, lambda m: f" {_number(m[0])} "),
    (r"(?<= )[-=]>(?= )", " to "),
    (r"([<>])=", lambda m: "≤" if m[1] == "<" else "≥"),
    (r"(?<! )[<>](?! )|<(?=\S)|(?<=\S)>|={2,}(?! \w)|[$€£¥]", " "),
    (f"[{''.join(_SIGNS)}]", lambda m: f" {_SIGNS[m[0]]} "),
]
