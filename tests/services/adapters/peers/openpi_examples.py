"""Sends the observation of one of openpi's examples (at 15a9616), and takes the actions as it does."""

import json
import sys

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

example, host, port, given = sys.argv[1], sys.argv[2], int(sys.argv[3]), np.load(sys.argv[4])
pictures, state, prompt = given["pictures"], given["state"], str(given["prompt"])
policy = WebsocketClientPolicy(host, port)

if example == "libero":
    element = {"observation/image": pictures[0], "observation/wrist_image": pictures[1]}
    actions = policy.infer({**element, "observation/state": state, "prompt": prompt})["actions"]
    assert len(actions) >= 5
elif example == "droid":
    request = {
        "observation/exterior_image_1_left": pictures[0],
        "observation/wrist_image_left": pictures[1],
        "observation/joint_position": state[:7],
        "observation/gripper_position": state[7:],
        "prompt": prompt,
    }
    actions = policy.infer(request)["actions"]
    assert actions.shape == (10, 8)
else:
    real = ["cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist"]
    cameras, horizon = (real, 25) if example == "aloha_real" else (real[:1], 10)
    images = {name: pictures[place].transpose(2, 0, 1) for place, name in enumerate(cameras)}
    broker = ActionChunkBroker(policy, horizon)
    actions = np.array([broker.infer({"state": state, "images": images})["actions"] for _ in range(horizon)])
print(json.dumps(actions.tolist()))
