"""examples/lerobot_arm.py, with a stand-in that has the methods of LeRobot's `Robot`."""

import runpy
import sys
from types import SimpleNamespace

import pytest

from benchmarks.page.server import LocalServer
from foretell import Client, InputError, ModelOptions
from foretell.services.config import ServerOptions, select_applications
from tests.services.harness import ROOT
from tests.tiny_policy import observation, write_tiny_policy

JOINTS, SEEN = ["pan.pos", "lift.pos", "elbow.pos", "gripper.pos"], observation()


class Arm:
    def __init__(self):
        self.action_features, self.sent, self.is_connected = dict.fromkeys(JOINTS, float), [], False

    def configured(self, config):
        cameras = {name: (camera.height, camera.width, 3) for name, camera in config.cameras.items()}
        self.observation_features = self.action_features | cameras
        return self

    def connect(self):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def get_observation(self):
        assert self.is_connected
        return SEEN.images | dict(sorted(zip(JOINTS, SEEN.state, strict=True)))

    def send_action(self, action):
        self.sent.append(action)
        if len(self.sent) == 12:
            raise KeyboardInterrupt


def test_the_arm_gets_the_policys_actions_and_is_always_released(tmp_path, monkeypatch):
    def run(arm, instruction):
        names = dict.fromkeys(["OpenCVCameraConfig", "SO101FollowerConfig"], SimpleNamespace)
        lerobot = SimpleNamespace(**names, Robot=Arm, SO101Follower=arm.configured)
        for module in ("", ".cameras", ".cameras.opencv", ".robots", ".robots.so_follower"):
            monkeypatch.setitem(sys.modules, f"lerobot{module}", lerobot)
        flags = f"--server {server.grpc_address} --port none --id arm --camera front=0"
        monkeypatch.setattr(sys, "argv", ["", *flags.split(), instruction])
        runpy.run_path(str(ROOT / "examples" / "lerobot_arm.py"))

    model = ModelOptions(model=write_tiny_policy(tmp_path / "a.safetensors"))
    options = ServerOptions(applications=select_applications(["vla"]), model=model)
    with LocalServer(options) as server, Client(server.grpc_address) as own:
        run(arm := Arm(), SEEN.instruction)
        assert arm.sent[:4] == [
            dict(zip(JOINTS, action, strict=True)) for action in own.act(SEEN).actions[:4]
        ]
        assert (len(arm.sent), arm.is_connected) == (12, False)
        with pytest.raises(InputError, match="instruction"):
            run(arm := Arm(), "juggle")
        assert (arm.sent, arm.is_connected) == ([], False)
