"""Asks for actions through openpi's client, as its LIBERO and ALOHA examples do, and then wrongly."""

import json
import sys

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

(host, port), given = sys.argv[1].split(":"), np.load(sys.argv[2])
image, state, prompt = given["image"], given["state"], str(given["prompt"])
policy = WebsocketClientPolicy(host, int(port))
libero = {"observation/image": image, "observation/wrist_image": image[::-1], "observation/state": state}
aloha = {"images": {"front": image.transpose(2, 0, 1)}, "state": state}
replies = [policy.infer({**fields, "prompt": prompt}) for fields in (libero, aloha)]
try:
    policy.infer({**libero, "observation/image": image / 255, "prompt": prompt})
except RuntimeError as error:
    actions, timing = [reply["actions"].tolist() for reply in replies], replies[1]["server_timing"]
    print(json.dumps([policy.get_server_metadata(), actions, sorted(timing), str(error)]))
