import io
import re

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell.api.errors import OptionError
from foretell.api.events import Segment, Stats, Transcript
from foretell.media.cues import Cue, SubtitleOptions, caption_cues
from foretell.media.lines import split_units
from foretell.media.phrases import columns
from foretell.media.subtitles import SubtitleWriter, format_subtitles


def subtitles(kind, *segments, **options):
    """Each segment is its text, start, end and channel."""
    made = [
        Segment(text=text, start=start, end=end, channel=channel, confidence=1, language="en")
        for text, start, end, channel in segments
    ]
    whole = Transcript(text="", language="en", duration=4e5, segments=tuple(made), words=(), stats=Stats())
    return format_subtitles(whole, kind, SubtitleOptions(**options))


def lines(text, width=42):
    (cue,) = caption_cues(text, 0, 1, SubtitleOptions(max_line_width=width))
    return cue.lines[0]


def test_srt_numbers_only_the_cues_it_writes():
    assert subtitles("srt", ("Hello.", 0, 1, 0), (" \n\0", 9, 10, 0), ("Q&A", 359999.9999, 360001, 0)) == (
        "1\n00:00:00,000 --> 00:00:01,500\nHello.\n\n2\n100:00:00,000 --> 100:00:01,500\nQ&A\n\n"
    )


def test_vtt_escapes_markup():
    assert subtitles("vtt", ("<b>Q&A --> x", 0, 1, 0)) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\n&lt;b&gt;Q&amp;A --&gt; x\n\n"
    )


@pytest.mark.parametrize(
    ("kind", "alone", "together"),
    [
        ("srt", "\n[Channel 1] Hello.\n\n", "\n[Channel 0] Is that you?\n[Channel 1] It is.\n\n"),
        ("vtt", "\n<v Channel 1>Hello.\n\n", "\n<v Channel 0>Is that you?</v>\n<v Channel 1>It is.</v>\n\n"),
    ],
)
def test_channels_are_tagged_and_share_a_cue_when_they_speak_at_once(kind, alone, together):
    text = subtitles(kind, ("Hello.", 0, 1, 1), ("Is that you?", 5, 6, 0), ("It is.", 5.1, 6, 1))
    assert (alone in text, text.endswith(together)) == (True, True)


@pytest.mark.parametrize(
    "expected",
    [
        "Forty-two columns all stay on the one line",
        "We walked down to the harbour|and watched the boats come in.",
        "When the rain stopped,|we all went out into the garden.",
        "She sent all the papers|to Dr. Jane Smith in the post.",
        "昨日は友達と一緒に|東京の美術館へ行きました。",
        "我们今天下午要去图书馆，|然后一起回家吃晚饭。",  # noqa: RUF001
        "안녕하세요 안녕하세요|안녕하세요 안녕하세요",
    ],
)
def test_lines_are_balanced_and_break_at_a_phrase(expected):
    space = " " if " " in expected else ""
    assert lines(expected.replace("|", space)) == expected.split("|")


@pytest.mark.parametrize(
    "words",
    [
        "コンピューター|の|性能|を|Foretell|で|3.14|倍|に|しました。",
        "他们|正在|图书馆|研究|人工|智能|的|历史",
        "他們|正在|圖書館|研究|人工|智慧|的|歷史",
        "วัน|นี้|อากาศ|ดี|มาก|เรา|จะ|ไป|เที่ยว|ทะเล",
    ],
)
@pytest.mark.parametrize("width", [16, 20])
def test_a_script_without_spaces_breaks_between_its_words(words, width):
    broken = lines(words.replace("|", ""), width)
    assert len(broken) > 1 and max(map(columns, broken)) <= width
    assert re.fullmatch(re.escape(words).replace(r"\|", r"\|?"), "|".join(broken))


def test_french_keeps_its_spaced_punctuation_and_its_articles():
    units = split_units("Il dit « le monde » et quoi ?", "fr", 42)
    assert [unit.text for unit in units] == ["Il", "dit", "« le", "monde »", "et", "quoi ?"]
    assert units[3].break_cost > units[2].break_cost > units[4].break_cost


def test_a_word_longer_than_a_line_is_cut_only_where_it_has_a_joint():
    assert lines("a " + "x" * 50 + " b") == ["a", "x" * 50, "b"]
    assert lines("e\u0301" * 20 + " " + "e\u0301" * 21) == ["e\u0301" * 20 + " " + "e\u0301" * 21]
    assert lines("mother-in-law-to-be", 10) == ["mother-in-", "law-to-be"]
    assert lines("ກີ່" * 16, 10) == ["ກີ່" * 8] * 2
    assert max(map(columns, lines("語" * 21 + "。" + "語" * 21))) <= 42


def test_the_wide_stand_ins_of_srt_fit_the_line():
    body = subtitles("srt", ("{a} {b} {c} {d} {e}", 0, 5, 0), max_line_width=20).splitlines()[2:]
    assert max(map(columns, body)) <= 20


def test_right_to_left_lines_are_marked_where_a_player_would_turn_them_round():
    cue = Cue(0, 1000, {0: ["Foretell שלום לכולם", "מה שלומכם היום?"]})
    body = SubtitleWriter("srt").cue(cue).splitlines()[2:4]
    assert body == ["\u200fForetell שלום לכולם", "מה שלומכם היום?\u200f"]
    assert "\u200f" not in subtitles("srt", ("The word is שלום.", 0, 2, 0))


def test_a_long_caption_is_cut_into_cues_if_there_is_time():
    text, options = "A red car is waiting at the lights. " * 4, SubtitleOptions()
    assert [(c.start, c.end, len(c.lines[0])) for c in caption_cues(text, 2, 4, options)] == [
        (2000, 3000, 2),
        (3000, 4000, 2),
    ]
    assert [len(cue.lines[0]) for cue in caption_cues(text, 2, 3, options)] == [4]
    assert caption_cues("\0 ", 2, 4, options) == []


HOSTILE = ["\n\n", "\r", "\u2028", "\x85", "-->", "--", ">", "<i>", "{\\an8}", "\\N", "&lt;", "\0", "\x1b[2J"]
HOSTILE += ["\u202e", "\ud800", "00:00:05,000 --> 00:00:06,000", "NOTE", " ", "語", " 7 ", "«", "?", "ש"]


@given(
    kind=st.sampled_from(["srt", "vtt"]),
    parts=st.lists(st.sampled_from(HOSTILE) | st.text(max_size=12), max_size=20),
    width=st.sampled_from([10, 42]),
)
def test_text_cannot_leave_its_cue(kind, parts, width):
    document = subtitles(kind, ("x" + "".join(parts), 0, 20, 0), ("end", 30, 31, 0), max_line_width=width)
    blocks = document.removeprefix("WEBVTT\n\n").split("\n\n")[:-1]
    body = [line for block in blocks for line in block.split("\n")[2 if kind == "srt" else 1 :]]
    assert all(line.strip() for line in body)
    forbidden = "[<>\0-\x1f\x7f-\x9f\u202e]" + (r"|[{}\\]|&\w+;" if kind == "srt" else "")
    assert not any(re.search(forbidden, line) for line in body)

    with av.open(io.BytesIO(document.encode()), format="srt" if kind == "srt" else "webvtt") as parsed:
        starts = [packet.pts for packet in parsed.demux() if packet.size]
    assert (len(starts), starts[-1]) == (len(blocks), 30_000)


def test_unknown_kind():
    with pytest.raises(OptionError, match="srt or vtt"):
        SubtitleWriter("ass")
