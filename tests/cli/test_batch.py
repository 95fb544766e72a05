"""Folders, `-o` and several formats, around a stand-in whose text counts the samples that it gets."""

import json
import os
import re
import wave
from pathlib import Path

import pytest

import foretell
from foretell import Done, Final, InputError, Segment, Stats, Word
from tests.cli import stand_ins
from tests.cli.test_endings import interrupted


class Counter(stand_ins.Model):
    loads, streams, during = 0, 0, None

    def __init__(self, options):
        super().__init__(options)
        Counter.loads += 1

    def stream(self, chunks, audio_format, options, *, live):
        Counter.streams += 1
        text = f"Heard {sum(map(len, chunks)) // 4} samples."
        span = {"start": 0.0, "end": 3.0, "confidence": 1.0}
        timed = zip(text.split(), (0.0, 1.0, 2.5), (1.0, 2.5, 3.0), strict=True)
        words = tuple(Word(word=w, start=s, end=e, confidence=1) for w, s, e in timed if options.words)
        segments = (Segment(text=text, language="en", **span),)
        yield Final(text=text, language="en", segments=segments, words=words, stats=Stats(), **span)
        if Counter.during:
            Counter.during()
        yield Done(duration=9, stats=Stats())


@pytest.fixture(autouse=True)
def work(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.setitem(vars(foretell), "Transcriber", Counter)
    for name, value in ("loads", 0), ("streams", 0), ("during", None):
        monkeypatch.setattr(Counter, name, value)
    record("in/a.wav", 100)
    record("in/deep/b.c.WAV", 200)


@pytest.fixture
def run(invoke):
    return lambda command: invoke("transcribe", *command.split())


def record(name, samples):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(name, "wb") as wav:
        wav.setparams((1, 2, 16000, 0, "NONE", ""))
        wav.writeframes(bytes(2 * samples))


def heard(folder="out"):
    """For each file in the folder, the input that its text came from."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {p.relative_to(folder).as_posix(): int(re.search(r"Heard (\d+)", p.read_text())[1]) for p in paths}


def test_a_folder_gives_its_recordings_at_any_depth(run):
    for name in "in/._a.wav", "in/.trash/c.wav", "elsewhere/d.wav", "in/no-suffix":
        record(name, 300)
    for name in "notes.txt", "cover.jpg", "main.ts", "Thumbs.db":
        Path("in", name).write_text("not sound " * 50)
    Path("in/deep/loop").symlink_to("..")
    Path("in/linked").symlink_to("../elsewhere")
    os.mkfifo("in/pipe.wav")
    result = run("in")
    assert (result.returncode, "not audio or video: 3" in result.stderr) == (0, True)
    names = [line.partition(":")[0] for line in result.stdout.splitlines()]
    assert names == ["in/a.wav", "in/deep/b.c.WAV", "in/linked/d.wav", "in/no-suffix"]


def test_raw_samples_are_known_by_their_names(run):
    Path("in/call.pcm").write_bytes(bytes(20))
    Path("in/LICENSE").write_bytes(bytes(40))
    assert run("in --encoding s16le").stdout == "in/call.pcm: Heard 10 samples.\n"


@pytest.mark.parametrize(
    "formats", ["--format srt,vtt,json,text", "--format srt --format vtt,json --format text,srt"]
)
def test_several_formats_come_from_one_pass_and_are_what_is_printed(run, formats):
    result = run(f"in -o out {formats}")
    assert (result.returncode, result.stdout, Counter.loads, Counter.streams) == (0, "", 1, 2)
    stems = {"a": 100, "deep/b.c": 200}
    assert heard() == {
        f"{stem}.{end}": n for stem, n in stems.items() for end in ("srt", "vtt", "json", "txt")
    }
    for kind, end in ("srt", "srt"), ("vtt", "vtt"), ("text", "txt"):
        assert Path(f"out/a.{end}").read_text() == run(f"in/a.wav --format {kind}").stdout
    fields = json.loads(Path("out/a.json").read_text())
    assert (fields["file"], "words" in fields) == ("in/a.wav", False)


def test_subtitles_use_word_times_and_the_size_that_is_asked_for(run):
    printed = run("in/a.wav --format srt --max-line-width 10 --max-line-count 1").stdout
    assert printed.endswith("\nHeard 100\n\n2\n00:00:02,500 --> 00:00:03,500\nsamples.\n\n")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("in/a.wav -o out/talk.srt", {"talk.srt": 100}),
        ("in/a.wav -o out/talk.srt --format vtt,srt", {"talk.srt": 100, "talk.vtt": 100}),
        ("in/a.wav -o out/talk.md", {"talk.md": 100}),
        ("in/a.wav -o out", {"a.txt": 100}),
        ("in/a.wav -o out/v1.2/", {"v1.2/a.txt": 100}),
        ("in/a.wav ./in/a.wav in/deep/b.c.WAV -o out", {"a.txt": 100, "b.c.txt": 200}),
        ("in/deep x -o out", {"deep/b.c.txt": 200, "x/a.txt": 300}),
        ("in/a.wav x/a.wav -o out", {"in/a.txt": 100, "x/a.txt": 300}),
        ("y -o out", {"A.mp3.txt": 400, "a.wav.txt": 500, "a.wav.mp3.txt": 600}),
    ],
)
def test_each_input_has_a_result_of_its_own(run, command, expected):
    for name, samples in ("x/a.wav", 300), ("y/A.mp3", 400), ("y/a.wav", 500), ("y/a.wav.mp3", 600):
        record(name, samples)
    assert (run(command).returncode, heard()) == (0, expected)
    assert (run(command).returncode, Counter.loads) == (0, 1)


def test_a_second_run_does_only_what_is_missing(run):
    run("in -o in --format srt")
    assert "Skipping 2 of 2" in run("in -o in --format srt --threads 1 --words").stderr
    assert Counter.loads == 1
    Path("in/a.srt").write_text("corrected")
    Path("in/deep/b.c.srt").unlink()
    assert run("in -o in --format srt,vtt").returncode == 0
    assert (Path("in/a.srt").read_text(), Counter.streams) == ("corrected", 4)
    assert all(Path("in", name).exists() for name in ("a.vtt", "deep/b.c.srt", "deep/b.c.vtt"))
    run("in -o in --format srt --overwrite")
    assert "Heard 100" in Path("in/a.srt").read_text()


@pytest.mark.parametrize("change", ["input", "options"])
def test_a_stale_result_is_made_again_unless_it_was_edited(run, change):
    run("in -o out")
    Path("out/a.txt").write_text("Heard 1, corrected")
    for name in ("in/a.wav", "in/deep/b.c.WAV") if change == "input" else ():
        record(name, 700)
    result = run("in -o out" + " --task translate" * (change == "options"))
    assert (result.returncode, "a.txt has been edited" in result.stderr, Counter.streams) == (0, True, 3)
    assert heard() == {"a.txt": 1, "deep/b.c.txt": 700 if change == "input" else 200}


def test_results_are_kept_when_their_inputs_move_or_their_history_is_lost(run, monkeypatch):
    run("in -o out")
    Path("in").rename("moved")
    assert run("moved -o out").returncode == 0
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    assert (run("moved -o out").returncode, Counter.loads) == (0, 1)
    assert run("moved -o new").returncode == 0


def test_another_inputs_result_is_neither_replaced_nor_taken_for_finished(run):
    record("x/a.wav", 300)
    run("in/a.wav -o out")
    result = run("x/a.wav -o out")
    assert (result.returncode, "holds the result of" in result.stderr, heard()) == (1, True, {"a.txt": 100})
    assert (run("x/a.wav -o out/a.txt").returncode, heard()) == (0, {"a.txt": 300})


def test_a_description_does_not_replace_a_transcript(run, invoke):
    run("in/a.wav -o out")
    result = invoke("describe", "in/a.wav", "-o", "out")
    assert (result.returncode, "the result of speech recognition" in result.stderr) == (1, True)


def test_a_named_file_is_replaced_only_if_it_is_empty(run):
    Path("mine.srt").write_text("mine")
    Path("empty.srt").touch()
    result = run("in/a.wav -o mine.srt")
    assert (result.returncode, "--overwrite" in result.stderr, Counter.loads) == (1, True, 0)
    assert run("in/a.wav -o empty.srt").returncode == run(f"in/a.wav -o {os.devnull}").returncode == 0
    assert (Path("mine.srt").read_text(), "Heard" in Path("empty.srt").read_text()) == ("mine", True)


def test_standard_input_is_never_taken_for_finished(run, monkeypatch):
    monkeypatch.setattr("foretell.cli.files.standard_input", lambda: Path("in/a.wav").open("rb"))  # noqa: SIM115
    assert [run("- -o out").returncode, run("- -o out").returncode, heard()] == [0, 1, {"stdin.txt": 100}]


def test_a_file_that_is_saved_during_the_run_is_kept(run):
    Counter.during = lambda: Path("out/a.txt").write_text("Heard 1")
    assert (run("in/a.wav -o out").returncode, heard()) == (1, {"a.txt": 1, "a.txt.partial": 100})


def test_a_bad_input_stops_no_other_and_is_tried_again(run):
    Path("in/0.mp3").write_text("not sound " * 50)
    Path("none").mkdir()
    record("in/blocked/c.wav", 300)
    Path("out/in").mkdir(parents=True)
    Path("out/in/blocked").write_text("Heard 1")
    for _ in range(2):
        result = run("absent.wav in none -o out --format json")
        assert (result.returncode, result.stderr.count("error: ")) == (1, 4)
        assert heard() == {"in/a.json": 100, "in/deep/b.c.json": 200, "in/blocked": 1}


def test_a_failure_part_of_the_way_leaves_its_text_under_another_name(run):
    def fail():
        raise InputError("the audio is truncated")

    Counter.during = fail
    result = run("in/a.wav -o out --format srt,json")
    assert (result.returncode, heard()) == (1, {"a.srt.partial": 100, "a.json.partial": 100})
    assert "a.srt.partial" in result.stderr
    Counter.during = None
    assert (run("in/a.wav -o out --format srt,json").returncode, heard()) == (
        0,
        {"a.srt": 100, "a.json": 100},
    )


def test_ctrl_c_leaves_nothing_that_looks_finished():
    Path("out").mkdir()
    Path("out/a.vtt").write_text("old")
    interrupted("transcribe in -o out --format srt,vtt --overwrite", "run")
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.srt.partial", "a.vtt", "a.vtt.partial"]
    assert (Path("out/a.vtt").read_text(), "Hello." in Path("out/a.srt.partial").read_text()) == ("old", True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("in --format srt", "give a folder with -o"),
        ("in/a.wav --format srt --format json", "several formats"),
        ("in/a.wav --format srt,ass -o out", "--format must be one of text, json, srt, vtt"),
        ("in -o all.srt", "names a file"),
        ("in/a.wav -o a.srt --format json", "does not fit"),
        ("in/a.wav -o in/a.wav --overwrite", "named like a recording"),
        ("in/a.wav -o link.txt --overwrite", "same file as the input"),
        ("in/a.wav -o . --hot-words a.txt --overwrite", "same file as the input"),
        ("in -o a.txt/out", "cannot write"),
        ("in --overwrite", "needs -o"),
        ("in --max-line-width 30", "apply to --format srt"),
        ("in/a.wav --format srt --max-line-count 0", "--max-line-count must be between"),
    ],
)
def test_bad_options_are_one_line_before_the_model_loads(run, command, cause):
    Path("a.txt").write_text("Lyon")
    Path("link.txt").symlink_to("in/a.wav")
    result = run(command)
    assert (result.returncode, result.stdout, Counter.loads) == (2, "", 0)
    assert re.fullmatch(rf"error: .*{cause}.*\n", result.stderr)
