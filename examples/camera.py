"""A running description of a camera: python examples/camera.py [HOST:PORT [PICTURE...]].

The pictures stand in for the camera. With OpenCV, send `Frame(frame[:, :, ::-1], now)`.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from foretell import Answer, Client, DescribeOptions, Frame, Question, Refused, VideoInput

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
pictures = [*map(Path, sys.argv[2:])] or [Path(__file__).parents[1] / "docs" / "rollout.jpg"]


def camera() -> Iterator[VideoInput]:
    yield Question("What do you see?", repeat=True)  # asked again of each newest frame
    for second, picture in enumerate(pictures):
        yield Frame(picture, second)
        time.sleep(1)


with Client(address) as client, client.watch(camera(), DescribeOptions(max_tokens=40)) as events:
    for event in events:
        if isinstance(event, Answer):
            print(f"{event.time:.0f} s: {event.text!r}", flush=True)
        elif isinstance(event, Refused):
            sys.exit(event.error)
