"""openpi's WebSocket protocol and OpenVLA's `/act`."""

import contextlib
import json

import json_numpy
import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from foretell import ControlOptions, InputError, Observation
from foretell.services.adapters import arrays
from foretell.services.adapters.robots import Keys
from foretell.services.adapters.transport import loads
from foretell.services.config import ObservationKeys
from tests.services.adapters import peers

IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
STATE, PROMPT = np.array([0.1, 0.6, 0.2, 1.0]), "open the drawer"
OBSERVATION = Observation({"front": IMAGE}, PROMPT, STATE)


def actions(own, **options):
    return [*map(list, own.act(OBSERVATION, ControlOptions(**options)).actions)]


def test_openpis_client_gets_the_same_actions(server, own, tmp_path):
    np.savez(tmp_path / "given.npz", image=IMAGE, state=STATE, prompt=PROMPT)
    metadata, replies, timing, error = peers.run(
        "openpi_robot.py", server.http_address, tmp_path / "given.npz"
    )
    assert metadata == {"model": "tiny.safetensors", "cameras": ["front"]}
    assert (replies, timing) == ([actions(own)] * 2, ["infer_ms", "prev_total_ms"])
    assert "'observation/image' must be a uint8 array" in error


def test_the_url_maps_keys_and_sets_options(server, own):
    query = "camera.front=left&state=hand,grip&prompt=task&horizon=2&max_action=0.5,0.5,0.5,0.5"
    with connect(f"ws://{server.http_address}/?{query}", proxy=None) as socket:
        socket.recv()
        socket.send(arrays.pack({"left": IMAGE, "hand": STATE[:3], "grip": 1.0, "task": np.asarray(PROMPT)}))
        assert arrays.unpack(socket.recv())["actions"].tolist() == actions(own, horizon=2, max_action=(0.5,))
        socket.send(arrays.pack({"right": IMAGE}))
        assert socket.recv().startswith("the observation has no 'left'; it has ['right']. [vla.observation]")
        with pytest.raises(ConnectionClosedError, match="1011"):
            socket.recv()


def test_act_gives_the_first_action_in_both_encodings(http, own):
    text = json_numpy.dumps({"image": IMAGE, "instruction": PROMPT, "state": STATE})
    expected = actions(own)
    assert json_numpy.loads(http.post("/act", content=text).text).tolist() == expected[0]
    assert json_numpy.loads(http.post("/act", json={"encoded": text}).json()).tolist() == expected[0]
    assert json_numpy.loads(http.post("/act?horizon=2", content=text).text).tolist() == expected[:2]


@pytest.mark.parametrize(
    ("query", "fields", "cause"),
    [
        ("", {"unnorm_key": "bridge"}, "norm_key"),
        ("", {"state": "far"}, "numbers"),
        ("", {"state": [1]}, "needs 4"),
        ("", {"instruction": 3}, "instruction"),
        ("", {"image": {"__numpy__": "AAAA", "dtype": "|O", "shape": [3]}}, "dtype"),
        ("", {"image": {"__numpy__": "AAAA", "dtype": "|u1", "shape": [9000, 9000, 3]}}, "its data has 3"),
        ("", {"image": {"__numpy__": "AAAA", "dtype": "|u1", "shape": [-1]}}, "shape"),
        ("", {"image": "picture.png"}, "uint8 array"),
        ("?model=other", {}, "no such option"),
        ("?camera.frnt=image", {}, "the camera 'frnt'; the policy has ['front']"),
        ("?horizon=0", {}, "horizon"),
    ],
)
def test_act_names_what_is_wrong(http, query, fields, cause):
    text = json_numpy.dumps({"image": IMAGE, "instruction": PROMPT, "state": STATE, **fields})
    reply = http.post(f"/act{query}", content=text)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)


@given(
    hnp.arrays(st.sampled_from(["?", "u1", ">i4", "<f2", "<f8"]), hnp.array_shapes(min_dims=0, min_side=0))
)
def test_arrays_come_back_as_they_went(array):
    through_json = json.loads(json_numpy.dumps(array), object_hook=arrays.from_json)
    for copy in (through_json, arrays.unpack(arrays.pack({"a": array}))["a"]):
        assert (copy.dtype, copy.shape, copy.tobytes()) == (array.dtype, array.shape, array.tobytes())


WORDS = st.sampled_from(
    ["image", "state", "prompt", "|u1", "<U1", "O", "AAAA", "dtype", "shape", "__numpy__"]
)
LEAVES = st.none() | st.integers(-1, 4) | st.floats() | WORDS | st.binary(max_size=4)
KEYS = WORDS | st.sampled_from([b"__ndarray__", b"__npgeneric__", b"data", b"dtype", b"shape"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4)
)


@given(st.sampled_from(["image", "state", "prompt"]), VALUES, st.binary(max_size=8), st.integers(0, 200))
def test_any_message_is_an_observation_or_an_input_error(key, value, junk, place):
    picture = {b"__ndarray__": True, b"data": bytes(12), b"dtype": "|u1", b"shape": [2, 2, 3]}
    packed = msgpack.packb({"image": picture, "prompt": "go", key: value})
    for data in (packed, packed[:place] + junk + packed[place:]):
        with contextlib.suppress(InputError):
            assert Keys({}, (), ObservationKeys()).read(arrays.unpack(data)).images["image"].dtype == np.uint8
    text = json.dumps({key: value}, default=repr, skipkeys=True)
    with contextlib.suppress(InputError):
        assert key in loads(text, object_hook=arrays.from_json)


def test_a_message_of_countless_empty_lists_is_refused():
    with pytest.raises(InputError, match="values"):
        arrays.unpack(msgpack.packb({"a": [[[]] * 1000] * 1000}))
