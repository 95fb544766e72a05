"""What the options of `transcribe` and `serve` become. No model and no server runs."""

import re

import pytest

from foretell import HotWord, ModelOptions, OptionError, TranscribeOptions
from foretell.cli.app import COMMANDS
from foretell.cli.commands.serve import ServeCommand
from foretell.cli.commands.transcribe import TranscribeCommand
from foretell.services.config import ServerOptions, select_applications

REMOTE = ("transcribe", "--server", "127.0.0.1:1")


@pytest.fixture(autouse=True)
def calls(monkeypatch, tmp_path):
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        TranscribeCommand, "run", lambda c: calls.append((c.options, c.server or c.model)) or 0
    )
    monkeypatch.setattr(ServeCommand, "run", lambda command: calls.append(command.server_options()) or 0)
    return calls


def test_the_defaults_are_those_of_python(invoke, calls):
    invoke("transcribe", "a")
    invoke("serve")
    assert calls == [(TranscribeOptions(), ModelOptions()), ServerOptions(model={"asr": ModelOptions()})]
    assert (calls[1].host, calls[1].grpc_port, calls[1].http_port) == ("127.0.0.1", 50051, 8000)


def test_search_options_belong_to_the_request(invoke, calls, tmp_path):
    (tmp_path / "names").write_text("Ada:2\n")
    flags = "--beam 4 --fusion-seconds 0 --no-label-context --hot-words names --hot-word a::b --hot-word c:.5"
    invoke(*REMOTE, "a", *flags.split())
    hot_words = (HotWord("Ada", 2), HotWord("a::b"), HotWord("c", 0.5))
    expected = TranscribeOptions(beam=4, fusion_seconds=0, label_context=False, hot_words=hot_words)
    assert calls == [(expected, REMOTE[-1])]


@pytest.mark.parametrize("command", [REMOTE[:1], REMOTE])
def test_the_audio_track_belongs_to_the_format(invoke, monkeypatch, command):
    tracks = []
    monkeypatch.setattr(TranscribeCommand, "run", lambda c: tracks.append(c.audio_format.track) or 0)
    for flags in ((), ("--audio-track", 0), ("--audio-track", 2)):
        invoke(*command, "a", *flags)
    assert tracks == [None, 0, 2]


@pytest.mark.parametrize("name", ["auto", "none", "hypothesis", "hybrid"])
def test_a_drafters_name_belongs_to_the_request(invoke, calls, name):
    invoke("transcribe", "a", "--draft", name)
    assert calls == [(TranscribeOptions(draft=name), ModelOptions())]


@pytest.mark.parametrize("drafter", ["mine.safetensors", "openai/whisper-tiny", "./hybrid"])
def test_what_must_be_loaded_belongs_to_the_process(invoke, calls, tmp_path, drafter):
    (tmp_path / "mine.safetensors").touch()
    flags = ("--draft", drafter, "--lm", "an/lm", "--head", "head", "--model", "a/model")
    invoke("transcribe", "a", *flags)
    invoke("serve", *flags)
    expected = ModelOptions(model="a/model", drafter=drafter, language_model="an/lm", head="head")
    assert calls == [(TranscribeOptions(draft="auto"), expected), ServerOptions(model={"asr": expected})]


def test_each_application_gets_its_own_model(invoke, calls):
    flags = "--model vlm=a=b --model asr=c --draft vlm=./d --lm e --head f --threads 1"
    invoke("serve", "asr", "vlm", *flags.split())
    invoke("serve", "vlm", "--model", "size=2")
    both, alone = calls
    assert both.model_of("asr") == ModelOptions(model="c", language_model="e", head="f", threads=1)
    assert both.model_of("vlm") == ModelOptions(model="a=b", drafter="./d", threads=1)
    assert (list(alone.applications), alone.model_of("vlm")) == (["vlm"], ModelOptions(model="size=2"))


def test_only_the_flags_that_are_given_override_the_file(invoke, calls, tmp_path):
    (tmp_path / "a.toml").write_text(
        "grpc_port = 1\nhttp_port = 2\n[access]\nallow_anonymous = true\n[asr]\ndevice = 'cpu'"
    )
    invoke("serve", "--config", "a.toml", "--grpc-port", 8000)
    invoke("serve", "--config", "a.toml", "--device", "auto")
    seen = [(c.grpc_port, c.http_port, c.access.allow_anonymous, c.model_of("asr").device) for c in calls]
    assert seen == [(8000, 2, True, "cpu"), (1, 2, True, "auto")]


def test_in_python_too_applications_share_hardware_but_no_model():
    both = select_applications(["asr", "vlm"])
    assert ServerOptions(applications=both, model=ModelOptions(threads=1)).model_of("vlm").threads == 1
    with pytest.raises(OptionError, match="cannot share"):
        ServerOptions(applications=both, model=ModelOptions(model="m"))
    with pytest.raises(OptionError, match="not being served"):
        ServerOptions(model={"vlm": ModelOptions()})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*REMOTE], "one or more files"),
        ([*REMOTE, "a", "--mic"], "--mic alone"),
        ([*REMOTE, "-", "-"], "only once"),
        ([*REMOTE, "a", "b", "--format", "srt"], "one input"),
        ([*REMOTE, "a", "--model", "m"], "--model cannot be used with --server"),
        ([*REMOTE, "a", "--device", "cpu"], "--device cannot be used with --server"),
        ([*REMOTE, "a", "--lm", "m"], "--lm cannot be used with --server"),
        ([*REMOTE, "a", "--head", "h"], "--head cannot be used with --server"),
        ([*REMOTE, "a", "--draft", "openai/whisper-tiny"], "with --server, --draft is one of"),
        ([*REMOTE, "a", "--sample-rate", "8000"], "--encoding"),
        ([*REMOTE, "a", "--audio-track", "-1"], "--audio-track"),
        ([*REMOTE, "--mic", "--audio-track", "1"], "do not apply to --mic"),
        ([*REMOTE, "a", "--endpoint", "0"], "endpoint"),
        ([*REMOTE, "a", "--beam", "0"], "beam"),
        ([*REMOTE, "a", "--fusion-seconds", "nan"], "--fusion-seconds"),
        ([*REMOTE, "a", "--hot-word", ":2"], "--hot-word: .*length"),
        ([*REMOTE, "a", "--hot-word", "a:-1"], "--hot-word: .*weight"),
        ([*REMOTE, "a", "--hot-word", "Lyon, Nantes"], "--hot-word: .*flag of its own"),
        ([*REMOTE, "a", "--hot-words", "absent"], "cannot read absent"),
        ([*REMOTE, "a", "--hot-words", "."], "cannot read ."),
        (["transcribe", "a", "--draft", "hybird"], "'hybird' is not a file.*hybrid"),
        (["serve", "--draft", "hybird"], "'hybird' is not a file"),
        (["serve", "--draft", "none"], "each request"),
        (["serve", "asr", "ocr"], "there is no application 'ocr'; choose from asr, vlm"),
        (["serve", "asr", "vlm", "--model", "m"], "--model asr=m or --model vlm=m"),
        (["serve", "asr", "vlm", "--draft", "a/b"], "--draft asr=a/b or --draft vlm=a/b"),
        (["serve", "--model", "vlm=m"], "vlm, which is not being served"),
        (["serve", "vlm", "--model", "m", "--model", "vlm=n"], "twice"),
        (["serve", "vlm", "--model", "vlm="], "no value"),
        (["serve", "vlm", "--draft", "eagle"], "each request"),
        (["serve", "vlm", "--lm", "m"], "--lm applies only to asr"),
    ],
)
def test_bad_options_are_one_line(invoke, calls, arguments, cause):
    result = invoke(*arguments)
    assert (result.returncode, result.stdout, calls) == (2, "", [])
    assert re.fullmatch(rf"error: .*{cause}.*\n", result.stderr)


def test_version(invoke):
    assert re.fullmatch(r"foretell \d+\.\d+\.\d+\n", invoke("--version").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(invoke, command):
    assert command in invoke("--help").stdout
    assert invoke(command, "--help").stdout.startswith(f"Usage: foretell {command}")
