"""Options, inputs and events to protobuf messages and back."""

import dataclasses
import math
from typing import get_args
from urllib.parse import quote

import pytest
from grpc import StatusCode
from hypothesis import assume, given
from hypothesis import strategies as st

import foretell as ft
from foretell.api import wire
from foretell.api.events import Progress
from foretell.api.status import Status
from foretell.api.v1 import control_pb2, picture_pb2, speech_pb2, stats_pb2, vision_pb2, voice_pb2
from foretell.media.wire import (
    decode_input,
    decode_messages,
    decode_observation,
    encode_act,
    encode_chat,
    encode_input,
    encode_observation,
)

MODULES = (speech_pb2, vision_pb2, control_pb2, voice_pb2, stats_pb2, picture_pb2)
MESSAGES = {name: getattr(pb, name) for pb in MODULES for name in pb.DESCRIPTOR.message_types_by_name}
OPTIONS = [ft.AudioFormat, ft.TranscribeOptions, ft.DescribeOptions, ft.ControlOptions, ft.SpeakOptions]
STREAMED = {
    speech_pb2.StreamTranscribeResponse: [*get_args(ft.Event), Progress],
    vision_pb2.ChatResponse: [ft.Delta, ft.Answer],
    vision_pb2.WatchRequest: [ft.Question, ft.Cancel],
    vision_pb2.WatchResponse: get_args(ft.VisionEvent),
    control_pb2.ControlResponse: [ft.Chunk],
    voice_pb2.SpeakRequest: get_args(ft.SpeakInput),
    voice_pb2.SpeakResponse: get_args(ft.SpeakEvent),
}

text, number, count = st.text(max_size=8), st.floats(0, 1e9), st.integers(0, 2**31)
pictures = st.binary(max_size=8) | st.builds(
    ft.RawFrame, st.just(b"abcdef"), st.just(2), st.just(1), layout=...
)


def several(strategy):
    return st.lists(strategy, max_size=3).map(tuple)


def any_value(annotation):
    if dataclasses.is_dataclass(annotation):
        return st.builds(annotation, **{f.name: any_value(f.type) for f in dataclasses.fields(annotation)})
    if ... in get_args(annotation):
        return several(any_value(get_args(annotation)[0]))
    return {str: text, float: number, int: count}.get(annotation, st.from_type(annotation))


def valid_value(option):
    """Any value within an option's declared limits."""
    if option.type is int:
        item = st.integers(option.ge, option.le)
    elif option.type is float:
        item = st.floats(
            option.gt if option.ge is None else option.ge, option.le, exclude_min=option.ge is None
        )
    elif option.name == "schema":
        item = st.fixed_dictionaries({"const": text})
    elif option.type is ft.HotWord:
        item = st.builds(ft.HotWord, text.filter(str.strip), st.floats(0, 10))
    else:
        item = st.from_regex(option.pattern[0], fullmatch=True) if option.pattern else any_value(option.type)
    return st.just(option.default) | (several(item) if option.is_tuple else item)


def sent(message):
    return type(message).FromString(message.SerializeToString())


def round_trip(value, message_type=None):
    return wire.decode(type(value), sent(wire.encode(message_type or MESSAGES[type(value).__name__], value)))


@pytest.mark.parametrize("cls", OPTIONS)
@given(data=st.data())
def test_options_round_trip(cls, data):
    options = cls()
    for name, option in cls.declared().items():
        try:
            options = dataclasses.replace(options, **{name: data.draw(valid_value(option))})
        except ft.OptionError:  # It contradicts an earlier option.
            continue
    assert round_trip(options) == options


@pytest.mark.parametrize("cls", OPTIONS)
def test_zeros_are_told_from_unset_fields(cls):
    """An option that can be 0, false or "", and has another default, must be `optional` in the proto."""
    assert wire.decode(cls, MESSAGES[cls.__name__]()) == cls()
    for name, option in cls.declared().items():
        if option.type in (int, float, bool, str):
            try:
                options = cls(**{name: option.type()})
            except ft.OptionError:
                continue
            assert round_trip(options) == options


@pytest.mark.parametrize(
    ("message_type", "cls"), [(m, cls) for m, members in STREAMED.items() for cls in members]
)
@given(data=st.data())
def test_streamed_items_round_trip(message_type, cls, data):
    item = data.draw(any_value(cls))
    assume(getattr(item, "status", None) != "lost")  # Only a client makes that one.
    assert repr(wire.decode_oneof(sent(wire.encode_oneof(message_type, item)))) == repr(item)


@given(any_value(ft.Transcript), st.sampled_from([None, "en"]))
def test_transcripts_round_trip(transcript, language):
    transcript = dataclasses.replace(transcript, language=language)
    assert round_trip(transcript, speech_pb2.TranscribeResponse) == transcript


@given(st.lists(st.builds(ft.Message, role=..., parts=several(text | pictures).filter(bool)), max_size=3))
def test_conversations_round_trip(messages):
    request = sent(encode_chat(messages, options := ft.DescribeOptions(tiles=2)))
    assert (decode_messages(request), wire.decode(ft.DescribeOptions, request.options)) == (messages, options)


@given(st.builds(ft.Frame, pictures, number) | any_value(ft.Question) | any_value(ft.Cancel))
def test_video_inputs_round_trip(item):
    assert decode_input(sent(encode_input(item))) == item


@given(
    st.builds(
        ft.Observation,
        st.dictionaries(text, pictures, min_size=1, max_size=3),
        text,
        several(st.floats(-1e9, 1e9)),
        episode=st.integers(0, 2**63 - 1),
        step=st.integers(0, 2**63 - 1),
        deadline=st.none() | st.floats(0.01, 1),
        scheduled=several(st.tuples(number, number)),
    )
)
def test_observations_round_trip(observation):
    request = sent(encode_act(observation, options := ft.ControlOptions(horizon=2)))
    assert vars(decode_observation(request.observation)) == vars(observation)
    assert wire.decode(ft.ControlOptions, request.options) == options
    assert sent(encode_observation(observation)).observation == request.observation


@pytest.mark.parametrize("name", sorted(MESSAGES.keys() & set(ft.__all__)))
def test_messages_have_the_fields_of_their_classes(name):
    fields = {field.name for field in dataclasses.fields(getattr(ft, name))}
    assert set(MESSAGES[name].DESCRIPTOR.fields_by_name) == fields


def test_an_answer_ends_only_in_ways_that_the_first_release_can_read():
    """A client refuses a `Finish` that it does not know, and loses the answer with it."""
    assert vision_pb2.Finish.values() == [0, 1, 2, 3, 4]


def test_the_service_names_are_those_of_the_proto():
    names = {service.full_name for pb in MODULES for service in pb.DESCRIPTOR.services_by_name.values()}
    assert names == {wire.SPEECH_SERVICE, wire.VISION_SERVICE, wire.CONTROL_SERVICE, wire.VOICE_SERVICE}


def test_unset_fields_of_other_messages_take_the_defaults():
    assert wire.decode(ft.HotWord, speech_pb2.HotWord(text="a")) == ft.HotWord("a", 1)
    assert wire.decode(ft.HotWord, speech_pb2.HotWord(text="a", weight=0)) == ft.HotWord("a", 0)
    assert wire.decode(ft.Answer, vision_pb2.Answer()).finish == "end"
    assert decode_input(vision_pb2.WatchRequest(question={})) == ft.Question()
    raw = {"picture": {"raw": {"data": b"abc", "width": 1, "height": 1}}}
    request = vision_pb2.ChatRequest(messages=[{"parts": [raw]}])
    assert decode_messages(request) == [ft.Message("user", (ft.RawFrame(b"abc", 1, 1),))]


@pytest.mark.parametrize(
    ("cls", "fields"),
    [
        (ft.TranscribeOptions, {"task": 9}),
        (ft.TranscribeOptions, {"endpoint_seconds": math.nan}),
        (ft.TranscribeOptions, {"beam": 0}),
        (ft.TranscribeOptions, {"beam": 65}),
        (ft.TranscribeOptions, {"fusion_seconds": -1}),
        (ft.TranscribeOptions, {"hot_words": [{"text": " "}]}),
        (ft.TranscribeOptions, {"hot_words": [{"text": "a", "weight": math.nan}]}),
        (ft.TranscribeOptions, {"hot_words": [{"text": "a"}] * 1001}),
        (ft.DescribeOptions, {"max_tokens": 0}),
        (ft.DescribeOptions, {"tiles": 0}),
        (ft.DescribeOptions, {"top_p": math.nan}),
        (ft.DescribeOptions, {"draft": "./file"}),
        (ft.DescribeOptions, {"stop": [""]}),
        (ft.SpeakOptions, {"accept": ""}),
    ],
)
def test_bad_options_are_refused(cls, fields):
    with pytest.raises(ft.OptionError):
        wire.decode(cls, MESSAGES[cls.__name__](**fields))


@pytest.mark.parametrize(
    "parts", [[], [{}], [{"picture": {"raw": {"data": b"ab", "width": 1, "height": 1}}}]]
)
def test_malformed_conversations_are_refused(parts):
    with pytest.raises(ft.InputError):
        decode_messages(vision_pb2.ChatRequest(messages=[{"parts": parts}]))


@pytest.mark.parametrize("cls", [ft.Chunk, ft.Spoken])
@pytest.mark.parametrize("status", [0, 99])
def test_an_unknown_status_is_not_taken_for_a_good_one(cls, status):
    with pytest.raises(ft.ForetellError, match=f"status number {status}") as raised:
        wire.decode(cls, MESSAGES[cls.__name__](status=status))
    assert raised.type is ft.ForetellError


@pytest.mark.parametrize("message_type", STREAMED)
def test_an_event_of_a_newer_version_is_skipped(message_type):
    assert wire.decode_oneof(message_type.FromString(b"\x7a\x00")) is None


@pytest.mark.parametrize(
    "cls", [getattr(ft, name) for name in ft.__all__ if name.endswith("Error") and name != "ForetellError"]
)
def test_errors_round_trip(cls):
    error = Status.from_error(cls("why")).to_error("host:1")
    assert (type(error), str(error)) == (cls, "why")


def test_a_long_message_is_whole_unless_a_trailer_cannot_hold_it():
    assert Status.from_error(ft.InputError("word " * 1000)).details == "word " * 1000
    for character in "a%\u00e9\U0001f600\n":
        details = Status.from_error(ft.InputError(character * 10_000)).details
        assert details.endswith(character + "\u2026") and 5900 < len(quote(details)) < 6100


def test_a_bug_tells_the_client_nothing():
    status = Status.from_error(KeyError("secret"))
    assert status.code is StatusCode.INTERNAL
    assert "secret" not in status.details
    assert type(status.to_error("host:1")) is ft.ForetellError
