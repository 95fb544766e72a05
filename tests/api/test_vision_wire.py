import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell import (
    Answer,
    Cancel,
    Delta,
    DescribeOptions,
    Frame,
    InputError,
    Message,
    OptionError,
    Question,
    RawFrame,
    Refused,
)
from foretell.api.v1 import picture_pb2
from foretell.api.v1 import vision_pb2 as pb
from foretell.api.wire import vision as wire
from foretell.media.wire import decode_input, decode_messages, encode_chat, encode_input
from tests.api.strategies import count, number, sent, several, stats, text

share = st.floats(0, 1, exclude_min=True)
options = st.builds(
    DescribeOptions,
    max_tokens=st.integers(1, 2**20),
    tiles=st.none() | st.integers(1, 64),
    keep_visual=share,
    temperature=st.just(0.0) | st.floats(1e-6, 100),
    top_k=st.integers(0, 2**31 - 1),
    top_p=share,
    seed=st.integers(0, 2**32 - 1),
    stop=several(text.filter(bool)),
    draft=...,
    draft_visual=...,
    min_change=st.floats(0, 1),
)
pictures = st.binary(max_size=8) | st.builds(
    RawFrame, st.binary(min_size=6, max_size=6), st.just(2), st.just(1), layout=...
)
messages = st.builds(Message, role=..., parts=several(text | pictures).filter(bool))
inputs = st.one_of(
    st.builds(Frame, pictures, st.floats(allow_nan=False)),
    st.builds(Question, text, count, st.booleans()),
    st.builds(Cancel, count),
)
counts = dict.fromkeys(("prompt_tokens", "cached_tokens", "encoded_tiles", "question"), count)
chat_events = st.builds(Delta, text=text, question=count) | st.builds(
    Answer, text=text, finish=..., stats=stats, time=number, **counts
)


@given(st.lists(messages, max_size=3), options)
def test_conversations_round_trip(messages, options):
    request = sent(encode_chat(messages, options))
    assert (decode_messages(request), wire.decode_options(request.options)) == (messages, options)


@given(inputs)
def test_inputs_round_trip(item):
    assert decode_input(sent(encode_input(item))) == item


@given(chat_events, chat_events | st.builds(Refused, error=text, question=count, time=number))
def test_events_round_trip(said, seen):
    assert wire.decode_chat_event(sent(wire.encode_chat_event(said))) == said
    assert wire.decode_watch_event(sent(wire.encode_watch_event(seen))) == seen


@pytest.mark.parametrize(
    "kind", [DescribeOptions, Message, Frame, Question, Cancel, Delta, Answer, Refused, RawFrame]
)
def test_messages_have_the_fields_of_their_classes(kind):
    message = getattr(picture_pb2 if kind is RawFrame else pb, kind.__name__)
    assert set(message.DESCRIPTOR.fields_by_name) == {field.name for field in dataclasses.fields(kind)}


def test_unset_fields_give_the_python_defaults():
    assert wire.decode_options(pb.DescribeOptions()) == DescribeOptions()
    assert decode_input(pb.WatchRequest(question={})) == Question()
    raw = {"picture": {"raw": {"data": b"abc", "width": 1, "height": 1}}}
    request = pb.ChatRequest(messages=[{"parts": [raw]}])
    assert decode_messages(request) == [Message("user", (RawFrame(b"abc", 1, 1),))]


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 0}, {"tiles": 0}, {"top_p": math.nan}, {"draft": "./file"}, {"stop": [""]}]
)
def test_bad_options_are_refused(fields):
    with pytest.raises(OptionError):
        wire.decode_options(pb.DescribeOptions(**fields))


def test_an_option_that_cannot_be_sent_is_an_option_error():
    with pytest.raises(OptionError):
        wire.encode_options(DescribeOptions(stop=("\udcff",)))


@pytest.mark.parametrize(
    "parts", [[], [{}], [{"picture": {"raw": {"data": b"ab", "width": 1, "height": 1}}}]]
)
def test_malformed_messages_are_refused(parts):
    with pytest.raises(InputError):
        decode_messages(pb.ChatRequest(messages=[{"parts": parts}]))


def test_an_event_of_a_newer_server_is_skipped():
    assert wire.decode_watch_event(pb.WatchResponse.FromString(b"\x7a\x00")) is None
