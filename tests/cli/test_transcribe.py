"""`foretell transcribe`, as a user runs it. Most cases use the shared server, which has its model loaded."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import wave

import pytest

from tests.containers import with_tracks
from tests.services.harness import FORETELL, MODEL, foretell
from tests.speech import SAMPLE, SENTENCES, pcm, silence, spoken

posix = pytest.mark.skipif(os.name != "posix", reason="this test needs POSIX signals, names or terminals")


@pytest.fixture
def remote(server):
    return ("transcribe", "--server", server.grpc_address)


def write_wav(path, data, channels=1):
    with wave.open(str(path), "wb") as wav:
        wav.setparams((channels, 2, 16000, 0, "NONE", ""))
        wav.writeframes(data)
    return path


def on_terminal(*arguments):
    """Standard output, and what a terminal on standard error was sent."""
    controller, terminal = os.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    command = [*FORETELL, *map(str, arguments)]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={**environment, "TERM": "xterm", "COLUMNS": "120"},
    ) as process:
        os.close(terminal)
        shown = b""
        try:
            while data := os.read(controller, 4096):
                shown += data
        except OSError:  # Linux's way to say that the other end has closed
            pass
        os.close(controller)
        return process.stdout.read().decode(), shown.decode()


def test_json_in_process_goes_on_after_bad_inputs(invoke, remote, tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "notes.txt").write_text("not audio " * 100)
    files = [
        str(tmp_path / "missing.wav"),
        str(SAMPLE),
        str(tmp_path / "empty.wav"),
        str(tmp_path / "notes.txt"),
    ]
    arguments = (*files, "--format", "json", "--words", "--language", "en,fr")
    result = invoke("transcribe", "--model", MODEL.model, "--precision", MODEL.precision, *arguments)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 1
    assert [line["file"] for line in lines] == files
    assert ["error" in line for line in lines] == [True, False, True, True]
    assert result.stderr.count("back end") == 1
    assert result.stderr.count("error: ") == 3

    good = lines[1]
    assert set(good) == {"file", "text", "language", "duration", "segments", "words", "stats", "warnings"}
    assert set(good["stats"]) == {"tokens", "passes", "decode_seconds", "seconds", "lossy"}
    assert good["stats"]["seconds"] > good["stats"]["decode_seconds"] > 0
    assert spoken(*(word["word"] for word in good["words"])) == spoken(good["text"]) == spoken(*SENTENCES)
    assert json.loads(invoke(*remote, *arguments).stdout.splitlines()[1])["text"] == good["text"]


def test_json_has_words_only_on_request(invoke, remote, tmp_path):
    assert "words" not in json.loads(
        invoke(*remote, write_wav(tmp_path / "a.wav", pcm(end=1.5)), "--format", "json").stdout
    )


def test_live_text_is_a_line_an_utterance(invoke, remote):
    result = invoke(*remote, SAMPLE, "--live")
    assert (result.returncode, result.stderr) == (0, "")
    assert [spoken(line) for line in result.stdout.splitlines()] == [spoken(text) for text in SENTENCES]


@pytest.mark.parametrize(
    ("kind", "start"), [("srt", r"1\n00:00:00,\d{3} --> "), ("vtt", r"WEBVTT\n\n00:00:00\.")]
)
def test_subtitles_from_standard_input(remote, kind, start):
    result = foretell(*remote, "-", "--format", kind, input=SAMPLE.read_bytes(), encoding=None)
    assert re.match(start, result.stdout.decode())
    assert spoken(result.stdout.decode().removeprefix("WEBVTT")) == spoken(*SENTENCES)


def test_silence_gives_valid_empty_subtitles(invoke, remote, tmp_path):
    result = invoke(*remote, write_wav(tmp_path / "silence.wav", bytes(32000)), "--format", "vtt")
    assert (result.returncode, result.stdout) == (0, "WEBVTT\n\n")


def test_channels_are_tagged(invoke, remote, tmp_path):
    right = pcm(end=3.6)
    stereo = b"".join(b"\0\0" + right[at : at + 2] for at in range(0, len(right), 2))
    result = invoke(*remote, write_wav(tmp_path / "stereo.wav", stereo, 2), "--split-channels")
    assert result.stdout.startswith("[Channel 1] The morning")
    assert "[Channel 0]" not in result.stdout


@posix
@pytest.mark.parametrize("ending", ["ctrl-c", "broken pipe"])
def test_finals_come_while_a_pipe_is_open_and_the_end_is_quiet(remote, ending):
    command = [*FORETELL, *remote, "-", "--live", "--encoding", "s16le", "--sample-rate", "16000"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(pcm(end=3.6) + bytes(32000))
        process.stdin.flush()
        assert spoken(process.stdout.readline().decode()) == spoken(SENTENCES[0])
        if ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            os.write(process.stdin.fileno(), pcm(end=1.5) + bytes(64000))
        assert process.wait(60) == (130 if ending == "ctrl-c" else 141)
        assert process.stderr.read() == b""


@posix
def test_ctrl_c_finishes_the_microphones_utterance(remote, tmp_path):
    # A microphone that hears the first sentence, is interrupted, and then hears only silence.
    (tmp_path / "heard").write_bytes(pcm(end=2.8))
    script = f"""
import os, signal, time
from foretell import AudioFormat
from foretell.cli import main
from foretell.cli.commands import transcribe
from foretell.media.source import Audio

def chunks():
    yield open({str(tmp_path / "heard")!r}, "rb").read()
    os.kill(os.getpid(), signal.SIGINT)
    while True:
        time.sleep(0.05)
        yield bytes(2)

transcribe.open_microphone = lambda: Audio(AudioFormat(encoding="s16le"), None, chunks())
main.main()
"""
    result = subprocess.run(
        [sys.executable, "-c", script, *remote, "--mic"], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, spoken(result.stdout)) == (130, spoken(SENTENCES[0]))


@posix
def test_names_are_utf8_text_in_any_locale(remote, tmp_path):
    odd = write_wav(tmp_path / "[bold]caf\u00e9\x1b[2J\x9b.wav", pcm(end=1.5))
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    text = foretell(*remote, odd, f"{odd}.missing", env=ascii_only)
    for stream in (text.stdout, text.stderr):
        assert "[bold]caf\u00e9" in stream
        assert not {"\x1b", "\x9b"} & set(stream)
    as_json = foretell(*remote, odd, "--format", "json", env=ascii_only).stdout
    assert json.loads(as_json)["file"] == str(odd)
    assert not {"\x1b", "\x9b"} & set(as_json)


@posix
def test_a_terminal_shows_tentative_text_dimmed(remote, tmp_path):
    output, shown = on_terminal(*remote, write_wav(tmp_path / "a.wav", pcm(end=3.6)), "--realtime")
    assert spoken(output) == spoken(SENTENCES[0])
    assert "\x1b" not in output
    assert re.search(r"\x1b\[2;3m ?\w", shown)


@posix
def test_a_terminal_shows_progress_on_a_long_file(remote, tmp_path):
    path = write_wav(tmp_path / "[red]long.wav", pcm(end=3.6) + bytes(60 * 32000))
    output, shown = on_terminal(*remote, path)
    assert spoken(output) == spoken(SENTENCES[0])
    assert "of 1:03" in shown


def test_an_unreachable_server_is_one_line(invoke):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = invoke("transcribe", SAMPLE, "--server", f"127.0.0.1:{unused.getsockname()[1]}")
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*no connection to a Foretell server.*\n", result.stderr)


def test_an_option_that_the_server_refuses_is_one_line(invoke, remote):
    result = invoke(*remote, SAMPLE, SAMPLE, "--language", "tlh")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"error: .*tlh.*\n", result.stderr)


def test_the_track_that_was_read_is_named_once_for_each_file(remote, tmp_path):
    paths = [tmp_path / "a.mkv", tmp_path / "b.mkv"]
    for path in paths:
        path.write_bytes(with_tracks([silence(1), silence(1)]))
    result = foretell(*remote, *paths, "--format", "json")
    warnings = [json.loads(line)["warnings"][0] for line in result.stdout.splitlines()]
    assert warnings[0].startswith("audio track 0 was read; choose another with --audio-track")
    assert result.stderr.splitlines() == [f"warning: {path}: {warnings[0]}" for path in paths]
