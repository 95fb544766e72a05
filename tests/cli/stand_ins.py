"""The `foretell` command around a stand-in for every model, which gets Ctrl-C at the moment in `CTRL_C`.

Run as a script, with the command's arguments. The moments are `import`, `load` and `run`.
"""

import contextlib
import os
import signal
import sys
from types import SimpleNamespace

import foretell
from foretell import Audio, Chunk, Delta, Final, Segment, Spoken, Stats
from foretell.cli.main import main

TEXT, SAMPLES = "Hello.", 2400


def reach(moment):
    if os.environ.get("CTRL_C") == moment:
        signal.raise_signal(signal.SIGINT)


def events(*first):
    yield from first
    reach("run")


class Model(contextlib.nullcontext):
    info = SimpleNamespace(
        model="fake", precision="fp32", device="cpu", backend="no", threads=1, drafter="", helpers=()
    )

    def __init__(self, options):
        super().__init__(self)
        reach("load")

    def stream(self, *_, live):
        fields = {"text": TEXT, "language": "en", "start": 0.0, "end": 1.0, "confidence": 1.0}
        return events(Final(**fields, segments=(Segment(**fields),), words=(), stats=Stats()))

    def chat(self, *_):
        return contextlib.closing(events(Delta(text=TEXT)))

    def speak(self, *_):
        return events(Audio(pcm=bytes(2 * SAMPLES), sample_rate=24000), Spoken(text=TEXT, status="complete"))

    def control(self, observations, options):
        for seen in observations:
            if seen.episode:
                reach("run")
            yield Chunk(episode=seen.episode, step=seen.step, status="complete", actions=((0.0,) * 4,))


class ImportWatcher:
    def find_spec(self, name, *_):
        if name == "typer":
            reach("import")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.meta_path.insert(0, ImportWatcher())
    for name in ("Client", "Transcriber", "Describer", "Speaker", "Controller"):
        setattr(foretell, name, Model)
    if sys.argv[1] == "train":
        sys.modules["foretell.training.asr.hybrid"] = SimpleNamespace(train=lambda run: reach("run") or {})
    main()
