import io
import json
import sys
from dataclasses import asdict

import pytest

from foretell import Done, Final, Partial, Segment, Stats, Transcript
from foretell.cli.batch import Task
from foretell.cli.commands.transcribe import TranscribeCommand, TranscriptOutput
from foretell.cli.display import Display

HOSTILE = "[red]x[/red] :smile: \x1b]0;title\x07"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_captions_are_styled_and_taken_literally(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with Display("name", None, live=True) as display:
        display.update(Partial(settled="sure", tentative=HOSTILE, start=0, end=1))
        display.draw()
    assert "\x1b[1msure\x1b[0m\x1b[2;3m[red]x[/red] :smile: " in screen.getvalue()
    assert "\x1b]" not in screen.getvalue()


def test_a_bars_name_is_taken_literally(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with Display(HOSTILE, 90, live=False):
        pass
    assert "[red]x[/red] :smile: " in screen.getvalue()
    assert "\x1b]" not in screen.getvalue()


def output(name, kind):
    return TranscriptOutput(Task([name], kind), TranscribeCommand.from_flags({"inputs": [name]}))


def test_a_final_is_one_harmless_line(capsys):
    final = Final(
        text=f"a\nb{HOSTILE}",
        language="en",
        start=0,
        end=1,
        confidence=1,
        segments=(),
        words=(),
        stats=Stats(),
    )
    output("name", "text").add(final)
    assert capsys.readouterr().out == "a b[red]x[/red] :smile: \ufffd]0;title\ufffd\n"


@pytest.mark.parametrize("fails", [False, True])
def test_json_has_each_final_as_it_arrives_and_is_one_object_in_the_end(fails, capsys):
    span = {"start": 0, "end": 1, "confidence": 1, "language": "en"}
    final = Final(text="a", segments=(Segment(text='a "b"\n', **span),), words=(), stats=Stats(), **span)
    out = output("a}", "json")
    out.add(final)
    out.add(final)
    early = capsys.readouterr().out
    if not fails:
        out.fields = asdict(Transcript.from_events([final, final, Done(duration=2, stats=Stats())]))
    out.close("lost" if fails else None)
    line = early + capsys.readouterr().out
    assert (
        json.loads(early + "]}")["segments"] == json.loads(line)["segments"] == [vars(final.segments[0])] * 2
    )
    assert (json.loads(line)["file"], line.count("\n"), "error" in json.loads(line)) == ("a}", 1, fails)
