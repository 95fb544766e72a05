"""The observations of openpi's examples, through its client, to servers set up as docs/protocols.md says."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.page.server import LocalServer
from foretell import Client, ControlOptions, Observation, OptionError
from foretell.services.adapters.robots import Keys
from foretell.services.config import ObservationKeys
from foretell.services.config_file import read_config
from foretell.vla.small import PolicyConfig
from tests.services.adapters import peers
from tests.tiny_policy import write_tiny_policy
from tests.tiny_vlm import picture

PROMPT, PICTURES = "transfer the cube", [picture(seed, 224, 224) for seed in range(4)]
DROID = """
cameras = { front = "observation/exterior_image_1_left", wrist = "observation/wrist_image_left" }
state = ["observation/joint_position", "observation/gripper_position"]
"""
ALOHA = f'default_instruction = "{PROMPT}"\ncameras.front = "images/cam_high"\n'
# The picture of each of the policy's cameras, the sizes of the state, an action and a chunk, and the table.
EXAMPLES = {
    "libero": ({"front": 0, "wrist": 1}, 8, 7, 5, ""),
    "droid": ({"front": 0, "wrist": 1}, 8, 8, 10, DROID),
    "aloha_sim": ({"front": 0}, 14, 14, 10, ALOHA),
    "aloha_real": ({"front": 0, "cam_right_wrist": 3}, 14, 14, 25, ALOHA),
}


def configured(folder, text):
    (folder / "foretell.toml").write_text(f"version = 1\n{text}")
    return read_config(folder / "foretell.toml")


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_gets_the_policys_actions(tmp_path, example):
    cameras, state_size, size, horizon, table = EXAMPLES[example]
    statistics = [0.0] * state_size, [1.0] * state_size, [-1.0] * size, [1.0] * size
    shape = PolicyConfig([*cameras], ["wait", PROMPT], *statistics, [], horizon=25, width=64, layers=1)
    write_tiny_policy(tmp_path / "a.safetensors", shape)
    text = f'[vla]\nmodel = "a.safetensors"\n[vla.defaults]\nhorizon = {horizon}\n[vla.observation]\n{table}'
    state = np.linspace(-1, 1, state_size)
    seen = Observation({name: PICTURES[place] for name, place in cameras.items()}, PROMPT, state)
    np.savez(given := tmp_path / "given.npz", pictures=PICTURES, state=state, prompt=PROMPT)
    with LocalServer(configured(tmp_path, text)) as server, Client(server.grpc_address) as own:
        host, port = server.http_address.split(":")
        options = ControlOptions(horizon=horizon)
        if example == "libero":  # Its --host may be a URL, after which the client puts the port.
            host, options = (
                f"ws://{server.http_address}/?max_action=0.25",
                replace(options, max_action=(0.25,)),
            )
        actions = peers.run("openpi_examples.py", example, host, port, given)
        assert actions == [*map(list, own.act(seen, options).actions)]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('cameras.frnt = "image"', r"vla.observation.cameras has 'frnt', .* cameras are \['front'\]"),
        ('default_instruction = "open the drawr"', r"default_instruction .* knows: 'open the drawer'"),
    ],
)
def test_a_table_that_does_not_fit_the_policy_ends_the_start(tmp_path, table, cause):
    write_tiny_policy(tmp_path / "a.safetensors")
    with pytest.raises(OptionError, match=cause):
        LocalServer(configured(tmp_path, f'[vla]\nmodel = "a.safetensors"\n[vla.observation]\n{table}'))


def test_the_message_and_the_url_override_the_configuration():
    keys = ObservationKeys(cameras={"front": "a"}, state="x", default_instruction="wait")
    message = {"a": PICTURES[0], "b": PICTURES[1], "x": 1, "y": 2}
    plain = Keys({}, ["front"], keys).read(message)
    other = Keys({"camera.front": "b", "state": "y"}, ["front"], keys).read(message | {"prompt": "go"})
    assert (plain.instruction, plain.state, other.instruction, other.state) == ("wait", (1,), "go", (2,))
    np.testing.assert_array_equal([plain.images["front"], other.images["front"]], PICTURES[:2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[vla.observation]\ncamera = {}", "did you mean cameras"),
        ('[vla.observation]\ncameras = "front"', "vla.observation.cameras must give a key"),
        ("[vla.observation]\nstate = [1]", "vla.observation.state"),
        ('[vla]\ndefault_instruction = "go"', "did you mean observation.default_instruction"),
        ("[vla]\nobservation = 1", "must be a table"),
        ("[asr.observation]", "asr.observation is not a known key"),
    ],
)
def test_a_wrong_table_is_named(tmp_path, text, cause):
    with pytest.raises(OptionError, match=cause):
        configured(tmp_path, text)
