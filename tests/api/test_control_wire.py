import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell import Chunk, ControlOptions, ForetellError, Observation, RawFrame
from foretell.api.v1 import control_pb2 as pb
from foretell.api.wire import control as wire
from foretell.media.wire import decode_observation, encode_act, encode_observation
from tests.api.strategies import count, number, sent, several, stats, text

share, value = st.floats(0.01, 1), st.floats(-1e9, 1e9)
actions, index = several(st.tuples(value, value)), st.integers(0, 2**63 - 1)
options = st.builds(ControlOptions, draft=...) | st.builds(
    ControlOptions,
    horizon=st.none() | st.integers(1, 64),
    norm_key=st.none() | text,
    crop=share,
    gripper_values=st.just(()) | st.tuples(value, value),
    max_action=several(number),
    max_change=several(number),
    early_exit=st.integers(0, 1024),
    tolerance=several(st.integers(0, 255)),
    keep_visual=share,
    max_reuses=st.integers(0, 16),
    reuse_change=st.floats(0, 1),
)
pictures = st.binary(max_size=8) | st.just(RawFrame(b"abcdef", 2, 1, "bgr"))
observations = st.builds(
    Observation,
    st.dictionaries(text, pictures, min_size=1, max_size=3),
    text,
    several(value),
    episode=index,
    step=index,
    deadline=st.none() | share,
    scheduled=actions,
)
chunks = st.builds(
    Chunk,
    episode=index,
    step=index,
    status=st.sampled_from(["complete", "partial", "replaced", "expired", "refused"]),  # `lost` is never sent
    actions=actions,
    forced=count,
    confirmed=count,
    grippers=several(count),
    error=text,
    stats=stats,
)


@given(observations, options)
def test_requests_round_trip(observation, options):
    request = sent(encode_act(observation, options))
    assert vars(decode_observation(request.observation)) == vars(observation)
    assert wire.decode_options(request.options) == options
    assert sent(encode_observation(observation)).observation == request.observation


@given(chunks)
def test_chunks_round_trip(chunk):
    assert wire.decode_chunk(sent(wire.encode_chunk(chunk))) == chunk


@pytest.mark.parametrize("kind", [ControlOptions, Observation, Chunk])
def test_each_message_has_the_fields_of_its_class(kind):
    names = {field.name for field in dataclasses.fields(kind)}
    assert set(getattr(pb, kind.__name__).DESCRIPTOR.fields_by_name) == names


def test_unset_options_are_the_defaults():
    assert wire.decode_options(pb.ControlOptions()) == ControlOptions()


@pytest.mark.parametrize("status", [0, 99])
def test_an_unknown_status_is_not_taken_for_a_good_one(status):
    with pytest.raises(ForetellError, match=f"status number {status}"):
        wire.decode_chunk(pb.Chunk(status=status))
