"""Drives a LeRobot arm from a Foretell server, until Ctrl-C. It needs `lerobot[feetech]`.

python examples/lerobot_arm.py --port /dev/ttyACM0 --id my_arm --camera front=0 "pick up the cube"
"""

import argparse
from contextlib import suppress

from lerobot.cameras.opencv import OpenCVCameraConfig
from lerobot.robots import Robot
from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig

from foretell import Client, ControlLoop, Observation


def drive(robot: Robot, client: Client, instruction: str, rate: float) -> None:
    """For any connected `Robot`. Its values are in the order in which LeRobot records them."""
    joints = [name for name, kind in robot.observation_features.items() if kind is float]
    cameras = [name for name, kind in robot.observation_features.items() if isinstance(kind, tuple)]

    def observe() -> Observation:
        now = robot.get_observation()
        return Observation({name: now[name] for name in cameras}, instruction, [now[name] for name in joints])

    with ControlLoop(client, observe, rate) as loop:
        for tick in loop:
            # With no action, the motors hold their last target. If yours take velocities, stop them here.
            if tick.action is not None:
                robot.send_action(dict(zip(robot.action_features, tick.action, strict=True)))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("instruction")
parser.add_argument("--server", default="127.0.0.1:50051")
parser.add_argument("--port", required=True, help="the arm's serial port")
parser.add_argument("--id", required=True, help="the name of its calibration")
parser.add_argument("--camera", required=True, action="append", help="NAME=INDEX, named as in the recordings")
parser.add_argument("--rate", type=int, default=30, help="that of the recordings")
arguments = parser.parse_args()

configs = {
    name: OpenCVCameraConfig(index_or_path=int(index), fps=arguments.rate, width=640, height=480)
    for name, index in (camera.split("=") for camera in arguments.camera)
}
arm = SO101Follower(SO101FollowerConfig(port=arguments.port, id=arguments.id, cameras=configs))
with Client(arguments.server) as client:
    arm.connect()
    try:
        with suppress(KeyboardInterrupt):
            drive(arm, client, arguments.instruction, arguments.rate)
    finally:
        arm.disconnect()  # LeRobot turns the torque off, so the arm may drop.
