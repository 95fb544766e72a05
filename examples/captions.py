"""Live captions: python examples/captions.py [HOST:PORT [FILE]]. The file stands in for a microphone."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from foretell import Client, Final, Partial

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
path = Path(sys.argv[2]) if len(sys.argv) > 2 else Path(__file__).with_name("sample.ogg")


def microphone() -> Iterator[bytes]:
    """Pieces may be cut anywhere. For raw samples, give `stream` an `AudioFormat`."""
    with path.open("rb") as file:
        while piece := file.read(1000):
            yield piece
            time.sleep(0.1)


with Client(address) as client, client.stream(microphone()) as events:
    for event in events:
        if isinstance(event, Partial):
            print(f"  {event.settled}[{event.tentative}]", file=sys.stderr)
        elif isinstance(event, Final):
            print(f"{event.start:5.1f} s  {event.text}", flush=True)
