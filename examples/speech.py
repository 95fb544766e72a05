"""Speaks text that arrives in pieces, as from an LLM: python examples/speech.py [HOST:PORT [FILE.wav]]."""

import sys
import wave

from foretell import Audio, Client, Spoken

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
path = sys.argv[2] if len(sys.argv) > 2 else "speech.wav"
pieces = ["The do", "or is op", "en. The battery", " is at 47%."]

sound = []
with Client(address) as client, client.speak(pieces) as events:
    for event in events:
        if isinstance(event, Audio):
            sound.append(event)  # A player would start here.
        elif isinstance(event, Spoken):
            print(f"{event.status}: {event.text} {event.error}")

with wave.open(path, "wb") as file:
    file.setparams((1, 2, sound[0].sample_rate, 0, "NONE", ""))
    file.writeframes(b"".join(piece.pcm for piece in sound))
