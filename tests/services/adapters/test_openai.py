"""OpenAI's API, through its own package."""

import base64
import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import soxr
from openai.types.audio import TranscriptionVerbose
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from foretell import AudioFormat, DescribeOptions, Flush, Message, TranscribeOptions
from foretell.api.defaults import RequestDefaults
from foretell.media.cues import SubtitleOptions
from foretell.media.source import open_audio
from foretell.media.subtitles import format_subtitles
from foretell.services.adapters.openai.realtime_settings import Settings
from tests.answers import encoded, noise
from tests.speech import SAMPLE, cut, finals, pcm, samples, spoken, to_pcm, wav
from tests.tiny_speech import sound

CLIP = ("clip.wav", wav(pcm(end=3.5)))
PICTURE = encoded(noise(8, 8))
IMAGE = {
    "type": "image_url",
    "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"},
}
MESSAGES = [{"role": "user", "content": [IMAGE, {"type": "text", "text": "What is it?"}]}]
TOOLS = [{"type": "function", "function": {"name": "get_current_timestamp", "parameters": {}}}]
TEXT = "The door is open. Seven."


@pytest.fixture(scope="module")
def api(server):
    client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"http://{server.http_address}/v1", api_key="none", max_retries=0, http_client=client
    ) as api:
        yield api


def refusal(call, *arguments, **fields):
    with pytest.raises(openai.BadRequestError) as raised:
        call(*arguments, **fields)
    assert raised.value.type == "invalid_request_error"
    return raised.value.body["message"]


def test_every_format_has_the_same_text(api, own):
    def ask(kind, **size):
        return api.audio.transcriptions.create(
            model="whisper-1", file=CLIP, response_format=kind, extra_body=size
        )

    expected = own.transcribe(CLIP[1], TranscribeOptions(words=True))
    assert ask("json").text + "\n" == ask("text") == expected.text + "\n"
    for kind, size in ("srt", {}), ("vtt", {"max_line_width": 20, "max_line_count": 1}):
        assert ask(kind, **size) == format_subtitles(expected, kind, SubtitleOptions(**size))
    assert "between 10 and 200" in refusal(ask, "srt", max_line_width=0)
    assert "srt or vtt" in refusal(ask, "json", max_line_count=1)


def test_verbose_json_is_whole_and_has_the_same_times(api, own):
    expected = own.transcribe(SAMPLE, TranscribeOptions(words=True, languages=("en",), prompt="A journey."))
    reply = api.audio.transcriptions.create(
        model="whisper-1",
        file=SAMPLE,
        language="en",
        prompt="A journey.",
        temperature=0,
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    reply = TranscriptionVerbose.model_validate(reply.to_dict())
    assert (reply.text, reply.language, reply.duration) == (expected.text, "english", expected.duration)
    assert [(w.word, w.start, w.end) for w in reply.words] == [
        (w.word, w.start, w.end) for w in expected.words
    ]
    assert [(s.text, s.end) for s in reply.segments] == [(s.text, s.end) for s in expected.segments]
    assert (
        [s.no_speech_prob for s in reply.segments] == [s.no_speech_prob for s in expected.segments] != [0] * 3
    )


def test_streamed_deltas_add_up_to_the_text(api):
    file = ("two.wav", wav(pcm(end=7.8) + bytes(64000) + pcm(8)))
    *deltas, done = api.audio.transcriptions.create(model="gpt-4o-transcribe", file=file, stream=True)
    assert (len(deltas), done.type) == (2, "transcript.text.done")
    assert "".join(event.delta for event in deltas) == done.text


def test_a_translation_is_the_task_translate(api, own):
    expected = own.transcribe(CLIP[1], TranscribeOptions(task="translate")).text
    assert api.audio.translations.create(model="whisper-1", file=CLIP).text == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": 2}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"model": "gpt-4o-transcribe-diarize"}, "speakers"),
        ({"include": ["logprobs"]}, "include"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
        ({"language": "tlh"}, "tlh"),
        ({"file": ("a.wav", b"not audio " * 100), "stream": True}, "not audio"),
        ({"file": ("a.wav", b"")}, "empty"),
    ],
)
def test_a_transcription_is_refused_by_name(api, fields, cause):
    assert cause in refusal(api.audio.transcriptions.create, **{"model": "whisper-1", "file": CLIP, **fields})


def test_chat_gives_the_same_answer_whole_and_streamed(api, own):
    expected = own.describe(PICTURE, "What is it?", DescribeOptions(max_tokens=9, temperature=0.8, seed=3))
    fields = {"model": "gpt-4o", "messages": MESSAGES, "max_tokens": 9, "temperature": 0.8, "seed": 3}
    whole = ChatCompletion.model_validate(
        api.chat.completions.create(**fields, n=1, presence_penalty=0).to_dict()
    )
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.prompt_tokens, 9)
    streamed = api.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in streamed)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, last.usage.total_tokens) == (
        "assistant",
        whole.usage.total_tokens,
    )


@pytest.mark.parametrize(("detail", "tiles"), [("auto", None), ("low", 1), ("high", 17)])
def test_detail_chooses_the_tiles(api, own, detail, tiles):
    image = IMAGE | {"image_url": IMAGE["image_url"] | {"detail": detail}}
    reply = api.chat.completions.create(
        model="m", messages=[{"role": "user", "content": [image]}], max_tokens=1
    )
    *_, expected = own.chat([Message("user", (PICTURE,))], DescribeOptions(max_tokens=1, tiles=tiles))
    assert reply.usage.prompt_tokens == expected.prompt_tokens
    assert (expected.stats.lossy == ()) == (detail == "high")


def test_a_reply_can_be_sent_back_as_a_turn(api, own):
    first = (
        api.chat.completions.create(model="m", messages=MESSAGES, max_completion_tokens=4).choices[0].message
    )
    messages = [*MESSAGES, first, {"role": "user", "content": "Why?"}]
    turns = [
        Message("user", (PICTURE, "What is it?")),
        Message("assistant", first.content),
        Message("user", "Why?"),
    ]
    *_, expected = own.chat(turns, DescribeOptions(max_tokens=4))
    assert (
        api.chat.completions.create(model="m", messages=messages, max_tokens=4).choices[0].message.content
        == expected.text
    )


class Sight(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    name: str | None = pydantic.Field(None, max_length=5)


def test_parse_gives_the_model_whole_and_streamed_and_the_reply_can_be_sent_back(api):
    fields = {"model": "m", "messages": MESSAGES, "response_format": Sight}
    reply = api.chat.completions.parse(**fields).choices[0].message
    assert isinstance(reply.parsed, Sight)
    with api.chat.completions.stream(**fields) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == reply.parsed
    later = [*MESSAGES, reply, {"role": "user", "content": "Again."}]
    assert api.chat.completions.parse(**fields | {"messages": later}).choices[0].message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        api.chat.completions.parse(**fields, max_tokens=5)
    anything = api.chat.completions.create(
        **fields | {"response_format": {"type": "json_object"}}, max_tokens=9
    )
    assert anything.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ({"json": {"const": {"a": None}}}, '{"a": null}'),
        ({"json": '{"const": 1}'}, "1"),
        ({"regex": "a{3}"}, "aaa"),
        ({"grammar": 'root ::= "b" "c"'}, "bc"),
        ({"choice": ["only"]}, "only"),
    ],
)
def test_vllm_s_structured_outputs(api, form, expected):
    reply = api.chat.completions.create(model="m", messages=MESSAGES, extra_body={"structured_outputs": form})
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    assert choice.to_dict().get("probabilities") == ({"only": 1} if "choice" in form else None)


def test_logprobs_are_the_same_whole_and_streamed(api, own):
    expected = own.describe(PICTURE, "What is it?", DescribeOptions(max_tokens=9, logprobs=2)).logprobs
    fields = {"model": "m", "messages": MESSAGES, "max_tokens": 9, "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate(api.chat.completions.create(**fields).to_dict()).choices[0].logprobs
    chunks = [chunk.choices[0].logprobs for chunk in api.chat.completions.create(**fields, stream=True)]
    for tokens in (whole.content, [token for chunk in chunks if chunk for token in chunk.content]):
        assert [(bytes(t.bytes), t.logprob, len(t.top_logprobs)) for t in tokens] == [
            (t.utf8, pytest.approx(t.logprob, abs=1e-3), 2) for t in expected
        ]


def test_tools_and_names_change_nothing_and_a_begun_answer_is_continued(api, own):
    turns = [Message("user", (PICTURE, "What is it?")), Message("assistant", "It is")]
    *_, expected = own.chat(turns, DescribeOptions(max_tokens=6))
    messages = [MESSAGES[0] | {"name": "ada"}, {"role": "assistant", "content": "It is"}]
    reply = api.chat.completions.create(model="m", messages=messages, tools=TOOLS, max_tokens=6)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
        expected.text,
        expected.prompt_tokens,
    )


def linked(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "n: "),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"extra_body": {"structured_outputs": {"json": {"type": "str"}}}, "stream": True},
            "Invalid type: str",
        ),
        (
            {"extra_body": {"structured_outputs": {"json": "{"}}},
            "structured_outputs.json is not a JSON schema",
        ),
        ({"extra_body": {"structured_outputs": {"regex": "a", "choice": ["a"]}}}, "together"),
        ({"extra_body": {"continue_final_message": True}}, "continue_final_message"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        (linked("picture.png"), "inline"),
        (linked("data:image/png;base64,?"), "base64"),
        ({**linked("data:image/png;base64,AAAA"), "stream": True}, "not a picture"),
    ],
)
def test_a_chat_is_refused_by_name(api, fields, cause):
    assert cause in refusal(api.chat.completions.create, **{"model": "m", "messages": MESSAGES, **fields})


def test_speech_is_the_same_sound_in_every_format(api, own):
    def say(**fields):
        return api.audio.speech.create(model="tts-1", voice="alloy", input=TEXT, **fields).content

    def heard(source, audio_format=None):
        with open_audio(source, audio_format) as audio:
            return np.frombuffer(b"".join(audio.chunks), "<f4")

    events = list(own.speak(TEXT))
    expected = heard(sound(events).astype(np.float32), AudioFormat(sample_rate=events[0].sample_rate))
    for kind in ("wav", "flac"):
        np.testing.assert_allclose(heard(say(response_format=kind)), expected, atol=1e-4)
    assert len(raw := say(response_format="pcm")) / 48000 == pytest.approx(len(expected) / 16000, abs=0.01)
    for fields in ({}, {"response_format": "opus"}, {"response_format": "aac"}):
        assert len(heard(say(**fields))) == pytest.approx(len(expected), abs=4000)
    telephone = say(response_format="mulaw", speed=2, instructions="Be cheerful.")
    assert len(telephone) / 8000 == pytest.approx(len(raw) / 48000 / 2, abs=0.05)
    lines = say(response_format="pcm", stream_format="sse").decode().split("\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert (b"".join(base64.b64decode(e["audio"]) for e in deltas), done["type"]) == (
        raw,
        "speech.audio.done",
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"speed": 5}, "speed"),
        ({"voice": {"id": "nobody"}}, "'nobody' is not loaded"),
        ({"input": " "}, "no text"),
        ({"input": "Open the door. The zebra."}, "zebra"),
    ],
)
def test_speech_is_refused_before_any_sound(api, fields, cause):
    assert cause in refusal(api.audio.speech.create, **{"model": "m", "voice": "ash", "input": TEXT} | fields)


def test_models_are_listed_without_paths_and_found_by_openais_names(api):
    names = [model.id for model in api.models.list()]
    assert (len(names), names[0], names[2]) == (4, "openai/whisper-tiny", "tiny.safetensors")
    assert [
        api.models.retrieve(name).id for name in (names[0], "whisper-1", "gpt-4o", "gpt-4o-mini-tts")
    ] == [names[0], names[0], names[1], names[3]]
    with pytest.raises(openai.NotFoundError) as raised:
        api.models.retrieve("other")
    assert raised.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("embeddings", b"{}", 404),
        ("models", b"{}", 405),
        ("chat/completions", b"{", 400),
        ("chat/completions", b"[" * 5000, 400),
        ("audio/speech", b'{"\\ud800": 1, "input": "a"}', 400),
        ("audio/transcriptions", b"", 400),
    ],
    ids=range(6),
)
def test_every_error_has_openais_shape(http, path, body, status):
    reply = http.post(f"/v1/{path}", content=body)
    assert (reply.status_code, set(reply.json()["error"])) == (status, {"message", "type", "param", "code"})


@pytest.fixture
def realtime(api, server):
    api = api.with_options(websocket_base_url=f"ws://{server.http_address}/v1")
    with api.realtime.connect(
        extra_query={"intent": "transcription"}, websocket_connection_options={"proxy": None}
    ) as connection:
        assert connection.recv().type == "session.created"
        yield connection


def at_24(start, end):
    return to_pcm(soxr.resample(samples(start, end), 16000, 24000))


def append(realtime, data):
    for piece in cut(data, 4801):
        realtime.input_audio_buffer.append(audio=base64.b64encode(piece).decode())


def until(realtime, ending):
    events = [realtime.recv()]
    while not events[-1].type.endswith((ending, "error")):
        events.append(realtime.recv())
    return events


def update(realtime, **fields):
    realtime.session.update(session={"type": "transcription", "audio": {"input": fields}})
    return realtime.recv()


def test_realtime_ends_an_item_at_each_pause(realtime, own):
    audio, options = at_24(0, 8.4), TranscribeOptions(languages=("en",), endpoint_seconds=0.35)
    expected = finals(own.stream([audio], AudioFormat(encoding="s16le", sample_rate=24000), options))
    detection = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 600, "silence_duration_ms": 350}
    reply = update(realtime, transcription={"model": "whisper-1", "language": "en"}, turn_detection=detection)
    assert reply.session.audio.input.turn_detection.prefix_padding_ms == 400
    append(realtime, audio)
    previous = None
    for final in expected[:2]:
        events = until(realtime, "completed")
        started, stopped, committed, completed = (
            event for event in events if not event.type.endswith("delta")
        )
        assert (completed.transcript, stopped.audio_end_ms) == (final.text, round(1000 * final.end))
        assert ({event.item_id for event in events}, committed.previous_item_id) == (
            {started.item_id},
            previous,
        )
        previous = started.item_id


def test_realtime_commits_clears_and_survives_bad_events(realtime, own):
    assert update(realtime, turn_detection=None).session.audio.input.turn_detection is None
    assert "tlh" in update(realtime, transcription={"language": "tlh"}).error.message
    assert "volume" in update(realtime, volume=11).error.param
    realtime.input_audio_buffer.commit(event_id="mine")
    error = realtime.recv().error
    assert (error.code, error.event_id) == ("input_audio_buffer_commit_empty", "mine")
    realtime.input_audio_buffer.append(audio="?")
    realtime.response.create()
    assert [realtime.recv().error.param for _ in range(2)] == ["audio", "type"]

    dropped, kept = at_24(8, 10), at_24(0, 8)
    append(realtime, dropped)
    realtime.input_audio_buffer.clear()
    until(realtime, "cleared")
    append(realtime, kept)
    realtime.input_audio_buffer.commit()
    *earlier, completed = until(realtime, "completed")
    audio_format, options = AudioFormat(encoding="s16le", sample_rate=24000), TranscribeOptions()
    expected = finals(own.stream([dropped, Flush(), kept], audio_format, options))[1:]
    assert (completed.transcript, completed.usage.seconds) == (" ".join(f.text for f in expected), 8)
    assert spoken("".join(e.delta for e in earlier if e.type.endswith("delta"))) == spoken(
        completed.transcript
    )


def test_hints_are_accepted_and_the_reply_says_what_is_in_force(realtime, api):
    hints = {"noise_reduction": {"type": "far_field"}, "transcription": {"delay": "low"}}
    given = update(realtime, turn_detection={"type": "server_vad", "threshold": 0.7}, **hints).session.audio
    assert (given.input.turn_detection.threshold, given.input.noise_reduction) == (0.5, None)
    older = {
        "input_audio_format": "g711_ulaw",
        "turn_detection": {"type": "semantic_vad", "eagerness": "low"},
    }
    realtime.send({"type": "transcription_session.update", "session": older})
    reply = json.loads(realtime.recv_bytes())
    given = reply["session"]["audio"]["input"]
    assert (reply["type"], given["format"]["rate"], given["turn_detection"]["type"]) == (
        "transcription_session.updated",
        8000,
        "semantic_vad",
    )
    warm, cold = (api.audio.transcriptions.create(model="m", file=CLIP, temperature=t) for t in (0.5, 0))
    assert warm.text == cold.text


def test_realtime_announces_speech_before_any_words(realtime):
    append(realtime, at_24(0, 0.7))
    assert realtime.recv().type == "input_audio_buffer.speech_started"


def test_realtime_reads_aloud_and_holds_no_conversation(realtime, api):
    def respond(text, instructions="Read the user text aloud verbatim."):
        message = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        realtime.response.create(response={"instructions": instructions, "input": [message]})
        return until(realtime, "response.done")

    realtime.session.update(session={"type": "realtime", "audio": {"output": {"voice": "ash", "speed": 1.5}}})
    assert realtime.recv().session.audio.output.speed == 1.5
    expected = api.audio.speech.create(model="m", voice="ash", input=TEXT, speed=1.5, response_format="pcm")
    assert b"".join(base64.b64decode(event.delta) for event in respond(TEXT)[1:-2]) == expected.content
    assert respond("🙂")[-1].response.status == "completed"
    assert "zebra" in respond("The zebra.")[0].error.message
    assert "verbatim" in respond(TEXT, "Answer the user.")[0].error.message


@pytest.mark.parametrize(
    ("detection", "semantic", "longest"),
    [
        ({"type": "server_vad"}, False, 2.5),
        ({}, True, 2.5),
        ({"type": "semantic_vad", "eagerness": "low"}, True, 5),
    ],
)
def test_a_clients_turn_detection_overrides_the_servers(detection, semantic, longest):
    settings = Settings(RequestDefaults(defaults={"semantic_endpoint": True}))
    options = settings.updated({"audio": {"input": {"turn_detection": detection}}}).options
    assert (options.semantic_endpoint, options.max_endpoint_seconds) == (semantic, longest)
