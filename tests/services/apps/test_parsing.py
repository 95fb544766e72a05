import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell import InputError
from foretell.api.v1 import control_pb2, vision_pb2
from foretell.services import hop
from foretell.services.apps import parsing

CHAT = vision_pb2.ChatRequest(
    messages=[{"parts": [{"text": "a"}, {"picture": {"encoded": bytes(parsing.MAX_FIELDS)}}]}],
    options={"top_p": 0.5, "seed": 300},
).SerializeToString()


@given(st.integers(0, 40), st.binary(max_size=6), st.booleans())
def test_damaged_bytes_parse_as_protobuf_does_or_are_an_input_error(place, junk, at_end):
    place = len(CHAT) - place if at_end else place
    data = CHAT[:place] + junk + CHAT[place:]
    assert parsing.parse(vision_pb2.ChatRequest, CHAT).options.seed == 300
    with contextlib.suppress(InputError):
        assert parsing.parse(vision_pb2.ChatRequest, data) == vision_pb2.ChatRequest.FromString(data)


@pytest.mark.parametrize(
    "message",
    [
        vision_pb2.ChatRequest(messages=[{"parts": [{}] * 300}] * 300),
        control_pb2.ActRequest(observation={"state": [0.5] * 60_000}),
    ],
    ids=["nested", "packed"],
)
def test_a_message_of_countless_fields_is_not_parsed(message):
    with pytest.raises(InputError, match="fields"):
        parsing.parse(type(message), message.SerializeToString())


@given(st.text())
def test_a_request_id_is_fit_for_a_log_and_a_header(offered):
    name = hop.request_id(offered)
    assert name.isascii() and name.isprintable() and " " not in name and 0 < len(name) <= 64
