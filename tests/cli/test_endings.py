"""How every command ends after Ctrl-C, with a full standard output, or with a bad input or output."""

import json
import os
import re
import subprocess
import sys
import wave
from pathlib import Path

import pytest

import foretell
from foretell import ModelError
from tests.answers import encoded, noise
from tests.cli import stand_ins
from tests.lerobot import write_dataset

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests need POSIX signals and links")

SERVER = "--server 127.0.0.1:1"
HELLO = {"text": "Hello.", "start": 0, "end": 1, "confidence": 1, "language": "en", "channel": 0}
HELLO |= {"model": "", "no_speech_prob": 0}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with wave.open("talk.wav", "wb") as wav:
        wav.setparams((1, 2, 16000, 0, "NONE", ""))
        wav.writeframes(bytes(32000))
    Path("photo.png").write_bytes(encoded(noise(4, 3)))
    Path("old.wav").write_text("old")
    Path("empty").mkdir()


def run(command, ctrl_c="", stdout=subprocess.PIPE, stdin=subprocess.DEVNULL):
    return subprocess.run(
        [sys.executable, stand_ins.__file__, *command.split()],
        env={**os.environ, "CTRL_C": ctrl_c},
        stdin=stdin,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=120,
    )


def interrupted(command, moment):
    result = run(command, moment)
    assert (result.returncode, "Traceback" in result.stderr) == (130, False)
    return result


def samples(name):
    with wave.open(name) as wav:
        return wav.getnframes()


@pytest.mark.parametrize("moment", ["import", "load"])
@pytest.mark.parametrize("command", ["transcribe talk.wav", "describe photo.png", "speak Hi -o new.wav"])
def test_json_is_whole_after_an_early_ctrl_c(command, moment):
    assert json.loads(interrupted(f"{command} --format json", moment).stdout)["error"] == "interrupted"
    assert not Path("new.wav").exists()


@pytest.mark.parametrize("flags", ["", "--live", "--split-channels", SERVER])
def test_json_keeps_what_was_recognized(flags):
    result = json.loads(interrupted(f"transcribe talk.wav --format json {flags}", "run").stdout)
    assert result == {"file": "talk.wav", "text": "Hello.", "segments": [HELLO], "error": "interrupted"}


@pytest.mark.parametrize(
    ("command", "moment", "expected"),
    [
        ("transcribe talk.wav --format vtt", "import", r"WEBVTT\n\n"),
        ("transcribe talk.wav --format vtt", "run", r"WEBVTT\n\n00:00:00.000 --> \S+\nHello\.\n\n"),
        ("transcribe talk.wav --format srt", "run", r"1\n00:00:00,000 --> \S+\nHello\.\n\n"),
        ("describe photo.png", "run", r"Hello\.\n"),
        (
            "describe photo.png --format json",
            "run",
            r'{"file": "photo.png", "text": "Hello.", "error": .*}\n',
        ),
        (f"load talk.wav {SERVER} --format json", "import", r'{.*"levels": \[\], "error": "interrupted"}\n'),
        ("serve", "import", ""),
    ],
)
def test_other_outputs_are_whole_after_ctrl_c(command, moment, expected):
    assert re.fullmatch(expected, interrupted(command, moment).stdout)


def test_replay_keeps_its_finished_episodes(tmp_path):
    result = interrupted(f"replay {write_dataset(tmp_path / 'data')} --format json", "run")
    assert json.loads(result.stdout)["episode"] == 0


def test_train_says_how_to_resume_and_keeps_the_old_weights():
    result = interrupted("train hybrid --data empty --work work -o old.wav", "run")
    assert (result.stdout, "again to resume" in result.stderr, Path("old.wav").read_text()) == (
        "",
        True,
        "old",
    )


def test_interrupted_speech_can_be_played_and_replaces_no_file():
    interrupted("speak Hi -o new.wav", "run")
    assert "old.partial.wav" in interrupted("speak Hi -o old.wav", "run").stderr
    assert samples("new.wav") == samples("old.partial.wav") == stand_ins.SAMPLES
    assert Path("old.wav").read_text() == "old"


def test_only_a_run_that_succeeds_replaces_a_file(invoke, monkeypatch):
    class Failing(stand_ins.Model):
        def speak(self, *_):
            yield from super().speak()
            raise ModelError("the model broke")

    for model, status in (Failing, 1), (stand_ins.Model, 0):
        assert Path("old.wav").read_text() == "old"
        monkeypatch.setitem(vars(foretell), "Speaker", model)
        assert invoke("speak", "Hi", "-o", "old.wav").returncode == status
    assert samples("old.wav") == samples("old.partial.wav") == stand_ins.SAMPLES


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this test needs /dev/full")
@pytest.mark.parametrize(
    "command",
    [
        "--version",
        "--help",
        f"transcribe talk.wav talk.wav --format json {SERVER}",
        f"describe photo.png {SERVER}",
        f"speak Hi {SERVER}",
        "train hybrid --data empty --work work -o weights",
    ],
)
def test_a_full_standard_output_is_one_line(command):
    with Path("/dev/full").open("wb") as full:
        result = run(command, stdout=full)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("Writing raw PCM")]
    assert lines == ["error: cannot write to standard output: No space left on device"]
    assert result.returncode == 1


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(
    "command",
    [
        "speak Hi --model old.wav -o link.wav",
        "train hybrid --data . -o link.wav",
        "train ceed --model old.wav -o link.wav",
    ],
)
def test_an_output_is_never_an_input(invoke, command, link):
    link("old.wav", "link.wav")
    result = invoke(*command.split())
    assert (result.returncode, "is the same file as the input" in result.stderr) == (2, True)
    assert Path("old.wav").read_text() == "old"


@pytest.mark.parametrize(
    ("command", "stream"),
    [("transcribe old.wav", "stdout"), ("describe old.wav", "stdout"), ("speak - -o old.wav", "stdin")],
)
def test_a_redirection_never_writes_to_an_input(command, stream):
    with Path("old.wav").open("a+b") as file:
        result = run(command, **{stream: file})
    assert (result.returncode, "same file" in result.stderr, Path("old.wav").read_text()) == (2, True, "old")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("transcribe absent.wav", "absent.wav"),
        ("transcribe old.wav photo.png empty", "old.wav"),
        ("transcribe talk.wav --language english", "--language must be a code"),
        ("transcribe talk.wav --hot-word Lyon --beam 1", "beam of 2"),
        ("describe talk.wav", "talk.wav"),
        ("describe photo.png old.wav --together", "old.wav"),
        ("describe photo.png --format srt", "needs a video"),
        ("replay empty", "empty"),
        ("train hybrid --data empty -o weights", "no recordings"),
        ("train hybrid --data . -o old.wav/weights", "cannot write"),
        ("train eagle --data empty -o weights", "no pictures"),
        ("train label-context --data empty -o weights", "manifest.jsonl"),
        ("train speech-drafter --data empty -o weights", "no .txt file"),
    ],
)
def test_a_bad_input_is_refused_before_the_model_loads(invoke, command, cause):
    result = invoke(*command.split(), "--model", "./no-model", *["--work", "work"] * ("train" in command))
    assert result.returncode in (1, 2)
    assert (cause in result.stderr, "no-model" in result.stderr) == (True, False)
