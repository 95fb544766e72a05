"""Where a subtitle's text may be broken, and what each break costs its reader."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from itertools import accumulate, pairwise

import budoux

# The cost of a break at each kind of place. The other costs of a line and of a cue are on this scale.
SENTENCE, CLAUSE, CONJUNCTION, PREPOSITION, WORD, INSIDE_PHRASE = 0.0, 1.5, 3.5, 4.5, 7.0, 14.0

_SENTENCE_END = re.compile(r"[.?!…。؟।\uff01\uff1f] ?[\"'”»」)]*$")
_CLAUSE_END = re.compile(r"[,;:、،؛\uff0c\uff1b\uff1a\u2013—] ?[\"'”»」)]*$")
_ABBREVIATION = re.compile(r"\s*(?:[A-HJ-Z]|Mr|Mrs|Ms|Dr|St|Prof|(?:\w\.)+\w)\.")

# Lines neither start with closing marks nor end with opening ones. Japanese small kana, and the vowels that
# Thai and Lao write beside their consonant, count among these.
_CLOSING = "、。，．！？：；）」』】》〉ー…,.!?:;)%»”\u2013—々ぁぃぅぇぉっゃゅょァィゥェォッャュョะาำๆະາຳ"  # noqa: RUF001
_OPENING = "（「『【《〈(«“¿¡เแโใไເແໂໃໄ\u1039\u17d2\u200d"  # noqa: RUF001
_SPACE = re.compile(rf"(?<!^[{_OPENING}])(?<! [{_OPENING}]) (?![{_CLOSING}]+(?: |$))")
"""A space at which a line may break. French also puts spaces inside its quotation marks and before `?`."""
_HAN, _KANA, _THAI = "\u3400-\u9fff\U00020000-\U0003ffff", "\u3040-\u30ff", "\u0e00-\u0e7f"
_UNSPACED = re.compile(f"[{_HAN}{_KANA}{_THAI}\u0e80-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u303f]")
"""Chinese, Japanese, Thai, Lao, Burmese and Khmer."""
_PARTICLES = frozenset("的了们們")
"""These Chinese words belong with the one before."""

_FUNCTION_WORDS = {
    "en": (
        "and but or because although while when where which who whether if unless until that how what why",
        "about after against among as at before between by during for from in into like of on through to"
        " under with without",
        "a an the my your his its our their every some very i i'm i've i'll he she we we're we've they"
        " they're you're it's is are was were be been has have had will would can could should not don't",
    ),
    "de": (
        "und aber oder sondern denn weil dass wenn ob als wie obwohl während",
        "am an auf aus bei beim durch für gegen im in ins mit nach ohne über um unter vom von vor zu zum zur",
        "der die das den dem des ein eine einen einem einer eines kein keine mein meine seine ihre sehr",
    ),
    "es": (
        "y e o pero porque aunque que cuando donde si como mientras",
        "a al con de del desde en entre hacia hasta para por sin sobre",
        "el la los las un una unos unas mi mis tu su sus se me te lo le les nos no muy",
    ),
    "fr": (
        "et mais ou donc car parce que qui quand lorsque si comme dont où qu'il qu'elle qu'on",
        "à au aux avec chez dans de depuis des du en entre par pour sans sous sur vers",
        "le la les un une ce cet cette ces mon ma mes son sa ses notre votre leur je tu il ils on ne se très",
    ),
    "it": (
        "e ed o ma perché che quando dove se come mentre",
        "a al alla con da dal del della dei di fra in nel nella per senza su sul tra",
        "il lo la i gli le un uno una mio mia suo sua non si mi ci molto",
    ),
    "nl": (
        "en maar of want omdat dat als toen terwijl",
        "aan bij door in met naar om op over te tot uit van voor zonder",
        "de het een mijn onze hun geen",
    ),
    "pt": (
        "e ou mas porque embora que quando onde se como enquanto",
        "à ao aos com da das de do dos em entre na nas no nos para pela pelo por sem sobre",
        "o a os as um uma meu minha seu sua não muito",
    ),
    "zh": (
        "但 但是 而 而是 因为 因為 所以 如果 和 与 與 及 或",
        "在 把 被 对 對 从 從 向 为 為",
        "最 很 不 这 這 那 一 第",
    ),
}
"""Conjunctions, prepositions, and other words that belong with the next word."""


def columns(text: str) -> int:
    """Wide characters count as two, and combining marks as none."""
    return len(text) if text.isascii() else sum(map(_character_columns, text))


def _character_columns(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def ends_sentence(word: str) -> bool:
    return bool(_SENTENCE_END.search(word)) and not _ABBREVIATION.fullmatch(word)


def ends_clause(word: str) -> bool:
    return bool(_CLAUSE_END.search(word))


def break_cost(before: str, after: str, language: str) -> float:
    """The cost of a break between two words. A phrase is told by its function words, without parsing."""
    if ends_sentence(before):
        return SENTENCE
    if ends_clause(before):
        return CLAUSE
    conjunctions, prepositions, leading = _function_words(language)
    last, first = (word.lower().replace("\u2019", "'").strip("\"'(«“¿¡ ,") for word in (before, after))
    # Where there is no list, the shortest words of an alphabet with capitals are mostly function words.
    short = language not in _FUNCTION_WORDS and len(last) <= 2 and last.islower()
    name = before.istitle() and after.istitle() and language != "de"
    if last in leading or short or name or last[-1:].isdigit() or last.endswith((".", "の")):
        return INSIDE_PHRASE
    if first in conjunctions or first in prepositions:
        return CONJUNCTION if first in conjunctions else PREPOSITION
    # A lone Chinese character is often the start of the next word, or else the end of the last one.
    if first in _PARTICLES or (_UNSPACED.fullmatch(last) and last not in _PARTICLES):
        return INSIDE_PHRASE
    return (WORD + INSIDE_PHRASE) / 2 if _UNSPACED.fullmatch(first) else WORD


@functools.cache
def _function_words(language: str) -> tuple[set[str], set[str], set[str]]:
    """English is always included, since a translation is labelled with the language that was spoken."""
    lists = zip(_FUNCTION_WORDS["en"], _FUNCTION_WORDS.get(language, ("", "", "")), strict=True)
    conjunctions, prepositions, others = (set(f"{english} {own}".split()) for english, own in lists)
    return conjunctions, prepositions, conjunctions | prepositions | others


def split_words(text: str, width: int) -> Iterator[str]:
    """Cut a line of text at each place where it may break. A space stays at the start of the word after it.

    A word that is wider than `width` is cut after its hyphens and slashes, or between the characters of a
    script without spaces. Any other stays whole.
    """
    edges = {0, len(text), *(space.start() for space in _SPACE.finditer(text))}
    edges.update(at for at in _unspaced_edges(text) if _may_break_unspaced(text[at - 1], text[at]))
    for start, end in pairwise(sorted(edges)):
        inner = range(start + 1, end) if columns(text[start:end].lstrip()) > width else ()
        cuts = [at for at in inner if _may_break_long_word(text[at - 1], text[at])]
        yield from (text[first:last] for first, last in pairwise([start, *cuts, end]))


def _unspaced_edges(text: str) -> Iterator[int]:
    """After punctuation, and where BudouX ends a phrase of Japanese or a word of Chinese or Thai."""
    if re.search(f"[{_KANA}]", text):
        script = "japanese"
    elif re.search(f"[{_THAI}]", text):
        script = "thai"
    elif han := "".join(re.findall(f"[{_HAN}]", text)):
        simplified = len(han.encode("gb2312", "ignore")) >= len(han.encode("big5", "ignore"))
        script = "simplified_chinese" if simplified else "traditional_chinese"
    else:
        return
    yield from accumulate(map(len, _parser(script).parse(text)[:-1]))
    yield from (at for at in range(1, len(text)) if ends_clause(text[at - 1]) or ends_sentence(text[at - 1]))


@functools.cache
def _parser(script: str) -> budoux.Parser:
    parser: budoux.Parser = getattr(budoux, f"load_default_{script}_parser")()
    return parser


def _may_break_unspaced(before: str, after: str) -> bool:
    if " " in (before, after) or before in _OPENING or after in _CLOSING:
        return False
    combining = unicodedata.category(after) in ("Mn", "Mc", "Me", "Cf")
    return not combining and bool(_UNSPACED.search(before + after))


def _may_break_long_word(before: str, after: str) -> bool:
    return after == " " or (before in "-/—\u0f0b" and after.isalnum()) or _may_break_unspaced(before, after)
