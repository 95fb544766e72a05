"""`foretell speak` and `train speech-drafter`, with a tiny random voice."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import av
import numpy as np
import pytest

from tests.services.harness import foretell, voice_model

TEXT = "The door is open."


@pytest.fixture
def local(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = voice_model(pytestconfig)
    return "--model", model.model, "--draft", model.drafter, "--precision", "fp32", "--threads", 1


def decoded(name):
    with av.open(name) as container:
        frames = list(container.decode(audio=0))
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


def test_every_format_holds_the_sound_that_a_server_pipes(invoke, local, server):
    piped = foretell("speak", "-", "--server", server.grpc_address, input=TEXT.encode(), encoding=None)
    expected = np.frombuffer(piped.stdout, "<i2")
    assert (piped.returncode, b"s16le, mono, 24000 Hz" in piped.stderr) == (0, True)
    for name in ("a.wav", "a.flac", "a.opus", "a.pcm"):
        result = invoke("speak", TEXT, "-o", name, "--format", "json", *local)
        report = json.loads(result.stdout)
        assert report["duration"] == pytest.approx(len(expected) / 24000, abs=1e-3)
        assert report["sentences"] == [
            {"text": TEXT, "status": "complete", "start": 0, "end": report["duration"]}
        ]
        assert (result.returncode, report["stats"]["lossy"]) == (0, [])
    assert all(
        np.array_equal(s, expected)
        for s in (decoded("a.wav")[0], decoded("a.flac")[0], np.fromfile("a.pcm", "<i2"))
    )
    samples, rate = decoded("a.opus")
    assert len(samples) / rate == pytest.approx(len(expected) / 24000, abs=0.021)


def test_a_telephone_s_wav_holds_the_raw_mu_law(invoke, local, tmp_path):
    for name in ("a.wav", "a.pcm"):
        assert invoke("speak", TEXT, "-o", name, "--encoding", "mulaw", *local).returncode == 0
    with av.open("a.wav") as container:
        assert (container.streams[0].codec.name, container.streams[0].rate) == ("pcm_mulaw", 8000)
    assert (tmp_path / "a.wav").read_bytes().count((tmp_path / "a.pcm").read_bytes()) == 1


def test_a_voice_that_is_named_is_loaded(invoke, local):
    result = invoke("speak", TEXT, "-o", "a.wav", "--voice", *local[1:])
    assert (result.returncode, local[1] in result.stderr) == (0, True)


def test_a_refused_sentence_fails_the_command_and_the_others_are_written(invoke, local):
    result = invoke("speak", "The \x1b[31mzebra. Open.", "-o", "a.wav", "--format", "json", *local)
    assert [s["status"] for s in json.loads(result.stdout)["sentences"]] == ["refused", "complete"]
    assert (result.returncode, "cannot say" in result.stderr, "\x1b" in result.stderr) == (1, True, False)
    assert len(decoded("a.wav")[0])


def test_empty_text_leaves_the_old_file(invoke, local, tmp_path):
    (tmp_path / "a.wav").write_text("old")
    result = invoke("speak", " ", "-o", "a.wav", "--format", "json", *local)
    assert (result.returncode, json.loads(result.stdout)["error"]) == (1, "there is no text to speak")
    assert (tmp_path / "a.wav").read_text() == "old"


@pytest.mark.parametrize(
    ("flags", "message"),
    [("-o a.mp3", "must end in .wav"), ("-o absent/a.wav", "cannot write"), ("--format json", "name a file")],
)
def test_a_bad_output_is_refused_before_a_model_is_loaded(invoke, flags, message):
    result = invoke("speak", TEXT, "--model", "absent", *flags.split())
    assert (result.returncode, message in result.stderr) == (2, True)


def test_a_drafter_that_was_trained_here_is_accepted_more_often(invoke, local, tmp_path, monkeypatch):
    recognizer = SimpleNamespace(transcribe=lambda *_: SimpleNamespace(text="the same"))
    monkeypatch.setattr("foretell.training.tts.calibration.Transcriber", lambda _: nullcontext(recognizer))
    (tmp_path / "text.txt").write_text(f"{TEXT} The zebra.\n" * 60)
    flags = "--data", ".", "--work", "work", "--epochs", 150, "--threads", 1, "-o", "own.safetensors"
    result = invoke("train", "speech-drafter", *local[:2], *flags)
    assert (json.loads(result.stdout)["phrases"], "Skipping 'The zebra.'" in result.stderr) == (48, True)

    def tokens_a_pass(*draft):
        draft = *draft, "--temperature", 0.3  # at which an untrained drafter seldom passes by chance
        result = invoke(
            "speak", f"{TEXT} " * 60, "-o", "a.wav", "--format", "json", "--accept", "exact", *local, *draft
        )
        stats = json.loads(result.stdout)["stats"]
        return stats["tokens"] / stats["passes"]

    assert tokens_a_pass("--draft", "own.safetensors") > 1.15 * tokens_a_pass()
