import io
import re

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell.api.errors import OptionError
from foretell.api.events import Segment
from foretell.media.subtitles import SubtitleWriter


def segment(text="Hello.", start=0.0, end=1.0, channel=0):
    return Segment(text=text, start=start, end=end, confidence=1.0, language="en", channel=channel)


def lines(text):
    return SubtitleWriter("srt").cue(segment(text)).splitlines()[2:-1]


def test_srt_numbers_only_the_cues_it_writes():
    writer = SubtitleWriter("srt")
    cues = [segment(), segment(" \n\0"), segment("Q&A", 61.5, 3723.004)]
    assert writer.header() + "".join(map(writer.cue, cues)) == (
        "1\n00:00:00,000 --> 00:00:01,000\nHello.\n\n2\n00:01:01,500 --> 01:02:03,004\nQ&A\n\n"
    )


def test_vtt_escapes_markup():
    writer = SubtitleWriter("vtt")
    assert writer.header() + writer.cue(segment("<b>Q&A --> x")) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.000\n&lt;b&gt;Q&amp;A --&gt; x\n\n"
    )


@pytest.mark.parametrize(("kind", "line"), [("srt", "[Channel 1] Hello."), ("vtt", "<v Channel 1>Hello.")])
def test_channel_tags(kind, line):
    assert SubtitleWriter(kind, tag_channels=True).cue(segment(channel=1)).splitlines()[-2] == line


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (1.001, 59.9996, "00:00:01,001 --> 00:01:00,000"),
        (3599.9999, 360000.25, "01:00:00,000 --> 100:00:00,250"),
        (2.0, 2.0, "00:00:02,000 --> 00:00:02,001"),
        (-0.01, -1.0, "00:00:00,000 --> 00:00:00,001"),
    ],
)
def test_times(start, end, expected):
    assert SubtitleWriter("srt").cue(segment(start=start, end=end)).splitlines()[1] == expected


def test_wrapping():
    assert lines("a" * 20 + " " + "b" * 21 + " c") == ["a" * 20 + " " + "b" * 21, "c"]
    assert lines("a" * 20 + " " + "b" * 22) == ["a" * 20, "b" * 22]
    assert lines("x" * 50) == ["x" * 42, "x" * 8]
    assert lines("e\u0301" * 43) == ["e\u0301" * 42, "e\u0301"]
    assert lines("語" * 30) == ["語" * 21, "語" * 9]
    assert lines("語" * 21 + "。終") == ["語" * 20, "語。終"]
    assert lines("語" * 19 + "Foretell") == ["語" * 19, "Foretell"]
    assert lines("안녕하세요 " * 4) == ["안녕하세요 안녕하세요 안녕하세요", "안녕하세요"]


HOSTILE = ["\n\n", "\r", "\u2028", "\x85", "-->", "--", ">", "<i>", "{\\an8}", "\\N", "&lt;", "\0", "\x1b[2J"]
HOSTILE += ["\u202e", "\ud800", "00:00:05,000 --> 00:00:06,000", "NOTE", " ", "語"]


@given(
    kind=st.sampled_from(["srt", "vtt"]),
    parts=st.lists(st.sampled_from(HOSTILE) | st.text(max_size=12), max_size=20),
)
def test_text_cannot_leave_its_cue(kind, parts):
    writer = SubtitleWriter(kind)
    cue = writer.cue(segment("x" + "".join(parts)))
    body = cue.splitlines()[2 if kind == "srt" else 1 : -1]
    assert all(line.strip() for line in body)
    forbidden = "[<>\0-\x1f\x7f-\x9f\u202e]" + (r"|[{}\\]|&\w+;" if kind == "srt" else "")
    assert not re.search(forbidden, "".join(body))

    document = (writer.header() + cue + writer.cue(segment("end", 2, 3))).encode()
    with av.open(io.BytesIO(document), format="srt" if kind == "srt" else "webvtt") as parsed:
        assert [(p.pts, p.duration) for p in parsed.demux() if p.size] == [(0, 1000), (2000, 1000)]


def test_unknown_kind():
    with pytest.raises(OptionError, match="srt or vtt"):
        SubtitleWriter("ass")
