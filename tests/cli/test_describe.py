"""`foretell describe` around a stand-in for the model. The services' tests run it against a real one."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path
from types import SimpleNamespace

import av
import pytest

import foretell
from foretell import Choice, Delta, DescribeOptions, Frame, ModelError, ModelOptions, Question, Refused
from foretell.media.picture import load_picture
from tests.answers import answer, encoded, noise


class FakeDescriber(contextlib.nullcontext):
    info = SimpleNamespace(
        model="fake", precision="fp32", device="cpu", backend="no", threads=1, drafter="", helpers=()
    )

    def __init__(self):
        super().__init__(self)
        self.deltas = ["A ", "cat."]
        self.finish = "end"
        self.asked = []

    def __call__(self, model):
        self.model = model
        return self

    def chat(self, messages, options):
        ((*pictures, prompt),) = (message.parts for message in messages)
        self.asked.append((prompt, options))
        self.sizes = [load_picture(picture).size for picture in pictures]
        return contextlib.closing(self._write())

    def _write(self):
        for text in self.deltas:
            if isinstance(text, Exception):
                raise text
            yield Delta(text=text)
        yield dataclasses.replace(answer("".join(self.deltas)), finish=self.finish)

    def watch(self, inputs, options, *, live):
        assert not live
        return contextlib.closing(self._watch(inputs, options))

    def _watch(self, inputs, options):
        for item in inputs:
            match item:
                case Question(repeat=True):
                    self.asked.append((item.text, options))
                case Frame() if self.deltas:
                    yield from (dataclasses.replace(e, time=item.time) for e in list(self._write())[-1:])
                case _:
                    yield Refused(error="no room", time=item.time)


@pytest.fixture(autouse=True)
def fake(monkeypatch, tmp_path):
    """Also works in a folder with two pictures and five seconds of video, all misleadingly named."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    Path("a.mp4").write_bytes(encoded(noise(4, 3)))
    Path("b").write_bytes(encoded(noise(6, 5), "JPEG"))
    with av.open("clip.png", "w", "matroska") as container:
        stream = container.add_stream("mpeg4", rate=2, width=64, height=48)
        for seed in range(10):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise(64, 48, seed))))
        container.mux(stream.encode())
    monkeypatch.setitem(vars(foretell), "Describer", fake := FakeDescriber())
    return fake


def objects(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_defaults_are_those_of_python(invoke, fake):
    result = invoke("describe", "a.mp4")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (0, "A cat.\n", 1)
    assert (fake.model, fake.asked) == (ModelOptions(), [("Describe this image.", DescribeOptions())])


def test_every_option_arrives(invoke, fake):
    request = {
        "max_tokens": 7, "tiles": 4, "keep_visual": 0.5, "temperature": 0.7, "top_k": 5, "top_p": 0.9,
        "seed": 3, "draft": "flash", "draft_visual": "pool", "min_change": 0,
    }  # fmt: skip
    model = {"model": "m", "precision": "fp32", "device": "cpu", "threads": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in {**request, **model}.items()]
    invoke("describe", "b", "--prompt", "Why?", "--stop", ".", "--stop", "!", *flags)
    assert fake.asked == [("Why?", DescribeOptions(**request, stop=(".", "!")))]
    assert fake.model == ModelOptions(**model)
    invoke("describe", "b", "--draft", "a.mp4")
    assert (fake.model, fake.asked[-1][1].draft) == (ModelOptions(drafter="a.mp4"), "auto")


def test_json_goes_on_after_bad_inputs(invoke):
    Path("blank").touch()
    Path("none").mkdir()
    Path("cut").write_bytes(Path("b").read_bytes()[:-20])
    files = ["none", "a.mp4", "blank", "clip.png", "cut", "absent", "b"]
    result = invoke("describe", *files, "--format", "json")
    lines = objects(result)
    assert (result.returncode, [line["file"] for line in lines]) == (1, files)
    failed = [line["file"] for line in lines if set(line) == {"file", "error"}]
    assert failed == ["none", "blank", "cut", "absent"]
    *errors, loaded = result.stderr.splitlines()  # Bad inputs are reported before the model loads.
    assert "back end" in loaded
    for name, line in zip(failed, errors, strict=True):
        assert (line.startswith("error: "), line.count(f" {name}:")) == (True, 1)

    picture, video = lines[1], lines[3]
    assert set(picture) == {"file", "text", "finish", "stats"}
    assert set(picture["stats"]) == {"tokens", "passes", "decode_seconds", "seconds", "lossy"}
    assert (video["text"], video["segments"]) == ("A cat.", [{"start": 0, "end": 5, "text": "A cat."}])
    assert video["stats"]["tokens"] == 9
    assert picture["stats"]["seconds"] > 1 and video["stats"]["seconds"] > 3  # the fake's, and reading


def test_together_asks_once(invoke, fake):
    (line,) = objects(invoke("describe", "b", "a.mp4", "--together", "--format", "json"))
    assert (line["files"], line["text"], fake.sizes) == (["b", "a.mp4"], "A cat.", [(6, 5), (4, 3)])
    result = invoke("describe", "b", "clip.png", "--together")
    assert (result.returncode, result.stdout) == (1, "")
    assert "error: clip.png: it is a video" in result.stderr


def test_a_folder_gives_each_input_the_formats_that_it_can_have(invoke, fake):
    Path("clip.png").rename("clip.mkv")
    Path("song.mp3").touch()
    for asked in 3, 3:
        assert (invoke("describe", ".", "-o", "out", "--format", "json,srt").returncode, len(fake.asked)) == (
            0,
            asked,
        )
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "a.json",
        "b.json",
        "clip.json",
        "clip.srt",
    ]
    assert Path("out/clip.srt").read_text() == invoke("describe", "clip.mkv", "--format", "srt").stdout
    Path("a.mp4").rename("a.png")
    assert invoke("describe", ".", "-o", "subtitles", "--format", "vtt").returncode == 0
    assert [path.name for path in Path("subtitles").iterdir()] == ["clip.vtt"]
    assert invoke("describe", ".", "--together", "-o", "both.json").returncode == 0
    assert json.loads(Path("both.json").read_text())["files"] == ["a.png", "b"]


def test_with_several_inputs_every_line_is_named(invoke, fake):
    fake.deltas = ["One\nt", "wo"]
    assert invoke("describe", "b", "clip.png", "--every", 4).stdout.splitlines() == [
        "b: One",
        "b: two",
        "clip.png: [0:00.0 - 0:05.0] One two",
    ]


def test_text_is_printed_as_it_is_written(invoke, fake):
    fake.deltas = ["A ", ModelError("it broke")]
    result = invoke("describe", "b")
    assert (result.returncode, result.stdout, "error: b: it broke" in result.stderr) == (1, "A \n", True)


@pytest.mark.parametrize(
    ("flags", "prompt", "options"),
    [
        ((), "Describe this image in one sentence.", {"max_tokens": 64, "stop": (". ", ".\n")}),
        (("--max-tokens", 9), "Describe this image in one sentence.", {"max_tokens": 9}),
        (("--prompt", "Who?"), "Who?", {}),
    ],
)
def test_a_video_gets_short_captions_unless_told_otherwise(invoke, fake, flags, prompt, options):
    invoke("describe", "clip.png", *flags)
    assert fake.asked == [(prompt, DescribeOptions(**options))]


def test_a_caption_that_is_cut_keeps_its_full_stop(invoke, fake):
    fake.deltas, fake.finish = ["A cat"], "stop"
    assert invoke("describe", "clip.png", "--every", 9).stdout.endswith("] A cat.\n")
    assert invoke("describe", "clip.png", "--every", 9, "--stop", "!").stdout.endswith("] A cat\n")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("srt", "1\n00:00:00,000 --> 00:00:05,000\nA cat.\n\n"),
        ("vtt", "WEBVTT\n\n00:00:00.000 --> 00:00:05.000\nA cat.\n\n"),
    ],
)
def test_subtitles_are_for_video(invoke, kind, expected):
    assert invoke("describe", "clip.png", "--every", 3, "--format", kind).stdout == expected
    result = invoke("describe", "b", "--format", kind)
    assert (result.returncode, result.stdout, "needs a video" in result.stderr) == (1, "", True)


@pytest.mark.parametrize("kind", ["text", "json", "srt", "vtt"])
def test_captions_before_a_fault_are_kept(invoke, kind):
    whole = Path("clip.png").read_bytes()
    Path("cut").write_bytes(whole[: len(whole) * 2 // 3])
    result = invoke("describe", "cut", "--format", kind)
    assert (result.returncode, "A cat." in result.stdout, "truncated" in result.stderr) == (1, True, True)
    assert kind != "json" or {"segments", "error"} <= set(objects(result)[0])


def test_equal_answers_in_a_row_are_one_segment(invoke, fake):
    def answers():
        for yes in (0.1, 0.3, 0.9, 0.7, 0.4):
            choices = Choice(text="yes", probability=yes), Choice(text="no", probability=1 - yes)
            yield [answer("yes" if yes > 0.5 else "no", choices=choices)]

    flags = "describe", "clip.png", "--every", 1, "--prompt", "Open?", "--choice", "yes", "--choice", "no"
    fake._write = answers().__next__
    assert invoke(*flags).stdout == "[0:00.0 - 0:02.0] no\n[0:02.0 - 0:04.0] yes\n[0:04.0 - 0:05.0] no\n"
    fake._write = answers().__next__
    segments = objects(invoke(*flags, "--format", "json"))[0]["segments"]
    assert [segment["choices"]["yes"] for segment in segments] == pytest.approx([0.2, 0.8, 0.4])
    fake._write = iter([answer(text)] for text in ("Yes.", "yes", "No.", "No.", "No.")).__next__
    assert invoke(*flags[:6]).stdout == "[0:00.0 - 0:02.0] Yes.\n[0:02.0 - 0:05.0] No.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_read_as_editors_save_it(invoke, fake, encoding):
    schema = {"type": "object", "properties": {"café": {"type": "string"}}}
    Path("s.json").write_text(json.dumps(schema, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    invoke("describe", "clip.png", "--schema", "s.json")
    assert fake.asked[0][1] == DescribeOptions(schema=schema)  # A caption's full stop would cut the JSON.


def test_a_changed_schema_makes_new_results_and_is_never_overwritten(invoke, fake):
    for kind, asked in ("string", 1), ("string", 1), ("integer", 2):
        Path("s.json").write_text(json.dumps({"type": kind}))
        invoke("describe", "b", "--schema", "s.json", "-o", "out/")
        assert len(fake.asked) == asked
    result = invoke("describe", "b", "--schema", "s.json", "-o", "s.json", "--overwrite")
    assert (result.returncode, Path("s.json").read_text()) == (2, '{"type": "integer"}')


@pytest.mark.parametrize("name", ["b", "clip.png"])
def test_an_answer_that_is_cut_short_gets_a_warning(invoke, fake, name):
    fake.finish = "length"
    result = invoke("describe", name, "--prompt", "Why?")
    assert re.search(f"warning: {name}: .*cut short after 3 tokens", result.stderr)


def test_a_refused_frame_fails_its_video(invoke, fake):
    fake.deltas = []
    result = invoke("describe", "clip.png")
    assert (result.returncode, "error: clip.png: at 0 s: no room" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("name", "kind"), [("b", "text"), ("b", "json"), *(("clip.png", kind) for kind in ("text", "srt", "vtt"))]
)
def test_what_the_model_writes_stays_text(invoke, fake, name, kind):
    fake.deltas = ["\x1b[2J\x9b\r", "\u202e<b>\n\n9\n", "00:00:09,000 --> 00:00:10,000"]
    printed = invoke("describe", name, "--format", kind, "--every", 60).stdout
    assert not set("\x1b\x9b\r\u202e") & set(printed)
    assert kind not in ("srt", "vtt") or (printed.count("-->"), "<b>" in printed) == (1, False)


@pytest.mark.parametrize(("name", "start"), [("b", "A cat."), ("clip.png", "[0:00.0")])
def test_standard_input_may_be_either(invoke, monkeypatch, name, start):
    monkeypatch.setattr("foretell.cli.files.standard_input", lambda: Path(name).open("rb"))  # noqa: SIM115
    assert invoke("describe", "-").stdout.startswith(start)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-", "-"], "only once"),
        (["b", "b", "--format", "vtt"], "one input"),
        (["b", "--every", "0"], "--every"),
        (["b", "--every", "nan"], "--every"),
        (["b", "--max-tokens", "0"], "--max-tokens"),
        (["b", "--keep-visual", "0"], "--keep-visual"),
        (["b", "--schema", "absent.json"], "--schema takes a file, and cannot read absent.json"),
        (["b", "--schema", "b"], "b is not"),
        (["b", "--regex", "a", "--choice", "a"], "cannot be used together"),
        (["b", "--prompt", "\udcff"], "not valid Unicode"),
        (["b", "--draft", "hybrid"], "'hybrid' is not a file.*eagle"),
        (["b", "--server", "127.0.0.1:1", "--model", "m"], "--model cannot be used with --server"),
        (["b", "--server", "127.0.0.1:1", "--draft", "a.mp4"], "with --server, --draft is one of"),
    ],
)
def test_bad_options_are_one_line_before_the_model_loads(invoke, arguments, cause):
    result = invoke("describe", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(rf"error: .*{cause}.*\n", result.stderr)
