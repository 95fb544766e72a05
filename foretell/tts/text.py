"""Text normalization: from a sentence as a language model writes it to the words that a reader would say."""

import html
import re
import unicodedata
from collections.abc import Collection

from foretell.api.errors import InputError
from foretell.tts import english
from foretell.tts.quantities import name_units

_TAGS = "a|b|i|u|p|br|em|strong|code|pre|span|div|li|ul|ol|h[1-6]|su[bp]|speak|break"
_MARKUP = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in {
        r"^\s*(?:```|~~~)[\w+#-]*\s*$": "",  # a code fence, with its language
        r"^[\s>]*(?:#+ |[-*+•] (?:\[[ xX]\] )?)?": "",  # a quotation, a heading, a bullet or a task
        r"!?\[([^][]*)\]\((?:[^()]|\([^()]*\))*\)": r"\1",  # a link or a picture is read as its text
        r"\]\(\w+://\S*\)|\[\^?\d+\]": "",  # the end of a link that began a sentence ago; a footnote
        rf"</?(?:{_TAGS})(?: [\w-]+=[^<>]*)? ?/?>": " ",
        r"(?<=\d) ?\* (?=\d)|(?<=\d)\*(?=\d)": " \N{MULTIPLICATION SIGN} ",
        r"\*+|`+|~~|(?<!\w)_+|_+(?!\w)": "",  # emphasis
        r"<\||\|>": " ",
        r"\s*\|\s*": ", ",  # a table's cells
        r"(?i)\b(?:https?://(?:www\.)?|www\.)([\w-]+(?:\.[\w-]+)*)(?:[:/?#]\S*[^\s.,;:!?)\]>\"'])?/?": r"\1",
    }.items()
]
_SUPERSCRIPTS = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
_PLAIN = (
    str.maketrans("‘’ʼ−–‐⁄", "'''---/")  # noqa: RUF001
    | dict.fromkeys(map(ord, "™®©\u00ad\u200b\u2060\ufeff\ufe0e\ufe0f\u20e3"))
    | {ord("—"): ", "}
)
_KEPT = frozenset(".,!?;:'-。，！？；：、¿¡।،؟\u200c")  # noqa: RUF001
_SIGNS = frozenset("%&+=@/°$€£¥")  # In other languages than English, the phonemizer names these.


def normalize_text(text: str, language: str = "en") -> str:
    """Drop markup and emoji, and write units as words. The result is empty if nothing is left to say.

    English numbers and abbreviations are written out too. Those of other languages are left to the model.
    """
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    text = re.sub(r"&#?\w+;", lambda match: html.unescape(match[0]), text).translate(_PLAIN)
    # NFKC alone would turn ten squared into 102, and one and a half into 11/2.
    text = re.sub(f"[{_SUPERSCRIPTS}]+", r"^\g<0>", re.sub("(?=[¼-¾⅐-⅞])", " ", text))
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN).split())
    if language != "en":
        text = name_units(text, language)
    elif not re.search("[\u3400-\u9fff]", text):  # English numbers would be out of place in Chinese.
        text = english.spell_out(text)
    text = re.sub(r"[][()]|(?<!\S)-+(?!\S)|--+", ", ", text)
    text = "".join(
        c if c in _KEPT or c in _SIGNS or unicodedata.category(c)[0] in "LMN" else " " for c in text
    )
    text = re.sub(r"\s*,[\s,]*(?=[.!?;:])", "", " ".join(text.split()))
    text = re.sub(r" ?([.,!?;:])(?: ?[.,;:])*", r"\1", text).strip(" ,").rstrip("-").lstrip(".:; ")
    return text if any(map(str.isalnum, text)) else ""


def check_script(text: str, scripts: Collection[str], tolerance: float = 0) -> None:
    """Refuse text if over `tolerance` of its letters are in other scripts.

    A script is named by the first word of its letters' names in Unicode.
    """
    letters = [character for character in text if character.isalpha()]
    foreign = [letter for letter in letters if _script(letter) not in (*scripts, "MODIFIER")]
    if len(foreign) > tolerance * len(letters):
        raise InputError(
            f"the text has {_script(foreign[0]).title()} script ({foreign[0]!r}), and this voice reads only "
            + " and ".join(name.title() for name in scripts)
        )


def _script(letter: str) -> str:
    return unicodedata.name(letter, "UNKNOWN").split()[0].partition("-")[0]
