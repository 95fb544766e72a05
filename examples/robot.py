"""A simulated robot opens a drawer: python examples/robot.py [HOST:PORT]. It needs the extra `sim`."""

import sys
from contextlib import closing
from itertools import islice

import numpy as np

from foretell import Client, ControlLoop, Observation
from foretell.sim.scene import Scene

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"

with closing(Scene("drawer-open")) as robot, Client(address) as client:
    robot.reset(np.random.default_rng(0))

    def observe() -> Observation:
        return Observation({"front": robot.picture()}, "open the drawer", robot.state.tolist())

    with ControlLoop(client, observe, rate=80) as loop:
        for tick in islice(loop, 240):
            if tick.action is not None and robot.step(tick.action):  # None means hold still
                print(f"The drawer is open after {tick.step + 1} steps.")
                break
        else:
            print(f"The drawer is not open after {tick.step} steps.")
