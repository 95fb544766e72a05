import dataclasses
import math

import pytest
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st

from foretell import (
    AudioFormat,
    Done,
    Final,
    Flushed,
    ForetellError,
    HotWord,
    InputError,
    ModelError,
    OptionError,
    OverloadedError,
    Partial,
    Segment,
    Stats,
    TranscribeOptions,
    Transcript,
    UnavailableError,
    Word,
)
from foretell.api.offsets import SampleCounter
from foretell.api.status import Status
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.v1 import stats_pb2
from foretell.api.wire import speech as wire
from tests.api.strategies import count, number, sent, several, stats, text

span = {"start": number, "end": number, "channel": count}


result = {
    "text": text,
    "segments": several(st.builds(Segment, text=text, language=text, confidence=number, **span)),
    "words": several(st.builds(Word, word=text, confidence=number, **span)),
    "stats": stats,
}
events = st.one_of(
    st.builds(Partial, settled=text, tentative=text, **span),
    st.builds(Final, language=text, confidence=number, **span, **result),
    st.builds(Flushed, time=number),
    st.builds(Done, duration=number, stats=stats, warnings=several(text)),
)
options = st.builds(
    TranscribeOptions,
    languages=several(text),
    task=...,
    prompt=text,
    words=...,
    window=...,
    retry=...,
    split_channels=...,
    endpoint_seconds=st.floats(0.1, 10),
    draft=st.text(min_size=1, max_size=8),
    seed=st.integers(0, 2**32 - 1),
    hot_words=several(st.builds(HotWord, text.filter(str.strip), st.floats(0, 10))),
    beam=st.none() | st.integers(1, 64),
    fusion_seconds=st.floats(0, 600),
    label_context=...,
)
formats = st.builds(
    AudioFormat, encoding=..., sample_rate=st.integers(1000, 768000), channels=st.integers(1, 32)
)


@given(events)
def test_events_round_trip(event):
    assert wire.decode_event(sent(wire.encode_event(event))) == event


@given(
    st.builds(
        Transcript, language=st.sampled_from([None, "en"]), duration=number, warnings=several(text), **result
    )
)
def test_transcripts_round_trip(transcript):
    assert wire.decode_transcript(sent(wire.encode_transcript(transcript))) == transcript


@given(formats, options, st.booleans(), count)
def test_configs_round_trip(audio_format, options, live, start):
    config = sent(wire.encode_config(audio_format, options, live=live, start_sample=start))
    assert wire.decode_format(config.format) == audio_format
    assert wire.decode_options(config.options) == options
    assert (wire.decode_live(config), config.start_sample) == (live, start)


@pytest.mark.parametrize(
    "kind", [AudioFormat, HotWord, TranscribeOptions, Partial, Final, Flushed, Done, Word, Segment, Stats]
)
def test_messages_have_the_fields_of_their_classes(kind):
    message = getattr(stats_pb2 if kind is Stats else pb, kind.__name__)
    assert set(message.DESCRIPTOR.fields_by_name) == {field.name for field in dataclasses.fields(kind)}


def test_unset_fields_give_the_python_defaults():
    config = pb.StreamConfig()
    assert wire.decode_format(config.format) == AudioFormat()
    assert wire.decode_options(config.options) == TranscribeOptions()
    assert wire.decode_live(config) is True


def test_zeros_are_told_from_unset_fields():
    zeros = TranscribeOptions(hot_words=(HotWord("a", 0),), fusion_seconds=0, label_context=False)
    assert wire.decode_options(sent(wire.encode_options(zeros))) == zeros
    assert wire.decode_options(pb.TranscribeOptions(hot_words=[{"text": "a"}])).hot_words == (HotWord("a"),)


@pytest.mark.parametrize(
    "fields",
    [
        {"task": 9},
        {"window": 9},
        {"endpoint_seconds": math.nan},
        {"beam": 0},
        {"beam": 65},
        {"fusion_seconds": -1},
        {"hot_words": [{"text": " "}]},
        {"hot_words": [{"text": "a", "weight": math.nan}]},
        {"hot_words": [{"text": "a"}] * 1001},
    ],
)
def test_bad_options_are_refused(fields):
    with pytest.raises(OptionError):
        wire.decode_options(pb.TranscribeOptions(**fields))


def test_options_that_cannot_be_sent_are_option_errors():
    with pytest.raises(OptionError):
        wire.encode_options(TranscribeOptions(prompt="\udcff"))
    with pytest.raises(OptionError):
        wire.encode_options(TranscribeOptions(hot_words=(HotWord("\udcff"),)))
    with pytest.raises(OptionError):
        wire.encode_config(AudioFormat(), TranscribeOptions(), live=True, start_sample=-1)


def test_an_event_of_a_newer_server_is_skipped():
    assert wire.decode_event(pb.StreamTranscribeResponse.FromString(b"\x7a\x00")) is None


@pytest.mark.parametrize("kind", [OptionError, InputError, ModelError, OverloadedError, UnavailableError])
def test_errors_round_trip(kind):
    error = Status.from_error(kind("why")).to_error("host:1")
    assert (type(error), str(error)) == (kind, "why")


def test_a_bug_tells_the_client_nothing():
    status = Status.from_error(KeyError("secret"))
    assert status.code is StatusCode.INTERNAL
    assert "secret" not in status.details
    assert type(status.to_error("host:1")) is ForetellError


def test_offsets_count_whole_samples_of_one_channel():
    counter = SampleCounter(AudioFormat(encoding="s16le", channels=2), 100)
    counter.advance(7)
    counter.check(101)
    with pytest.raises(InputError, match="gap"):
        counter.check(102)
    with pytest.raises(InputError, match="overlap"):
        counter.check(100)
    with pytest.raises(InputError, match="raw encoding"):
        SampleCounter(AudioFormat(), 0).check(0)
