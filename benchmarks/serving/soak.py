"""All four pipelines for a long time, with cancellations and bad input mixed in."""

import contextlib
import io
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

import httpx2
import numpy as np
from PIL import Image

from benchmarks.serving import inputs
from foretell import Client, DescribeOptions, Done, InputError, Message, Observation, OptionError, Spoken
from foretell.services.launcher import Server
from foretell.training.tts.reports import sample_reports

_SAMPLES = 120  # of memory


class Soak:
    def __init__(
        self, server: Server, client: Client, recordings: Sequence[Path], text: Sequence[str]
    ) -> None:
        self._server, self._client, self._recordings, self._text = server, client, recordings, text
        self._http = httpx2.Client(base_url=f"http://{server.http_address}", trust_env=False, timeout=120)

    def listen(self, generator: np.random.Generator) -> None:
        audio = inputs.sample(self._recordings[generator.integers(len(self._recordings))])

        def spoken() -> Iterator[bytes]:
            for at in range(0, len(audio), inputs.SECOND // 10):
                time.sleep(0.1)
                yield audio[at : at + inputs.SECOND // 10]

        *_, last = self._client.stream(spoken(), inputs.PCM)
        assert isinstance(last, Done) and last.stats.tokens

    def upload(self, generator: np.random.Generator) -> None:
        path = self._recordings[generator.integers(len(self._recordings))]
        assert self._http.post("/v1/audio/transcriptions", files={"file": path.read_bytes()}).json()["text"]

    def describe(self, generator: np.random.Generator) -> None:
        assert self._client.describe(
            self._picture(generator), options=DescribeOptions(max_tokens=24)
        ).stats.tokens

    def chat(self, generator: np.random.Generator) -> contextlib.AbstractContextManager[object]:
        return self._client.chat([Message("user", (self._picture(generator), "Describe it."))])

    def control(self, generator: np.random.Generator) -> None:
        def observations() -> Iterator[Observation]:
            for step in range(10):
                yield inputs.observation(generator, step=step)
                time.sleep(0.3)

        statuses = [chunk.status for chunk in self._client.control(observations())]
        assert len(statuses) == 10 and set(statuses) <= {"complete", "replaced"}

    def speak(self, generator: np.random.Generator) -> None:
        *_, last = self._client.speak(self._text[generator.integers(len(self._text))])
        assert isinstance(last, Spoken) and last.status == "complete"

    def cancel(self, generator: np.random.Generator) -> None:
        client, sample = self._client, inputs.sample()
        starts = (
            lambda: client.stream([sample], inputs.PCM),
            lambda: self.chat(generator),
            lambda: client.control(inputs.observation(generator, step=step) for step in range(5)),
            lambda: client.speak(" ".join(self._text[:5])),
        )
        with starts[generator.integers(len(starts))]():
            time.sleep(generator.uniform(0, 0.5))

    def misbehave(self, generator: np.random.Generator) -> None:
        client, junk = self._client, generator.bytes(5000)
        for call in (
            lambda: list(client.stream([b"not audio" + junk])),
            lambda: client.describe(junk),
            lambda: client.act(Observation({"other": junk}, "open the drawer")),
            lambda: list(client.speak(" ")),
        ):
            with contextlib.suppress(InputError, OptionError):
                call()
                raise AssertionError("bad input was accepted")
        for path in ("/act", "/v1/chat/completions", "/v1/audio/speech"):
            assert self._http.post(path, content=junk).status_code == 400

    def warm(self, generator: np.random.Generator) -> None:
        """Fills the cache of conversations, which the short ones would take a quarter of an hour to do."""
        for _ in range(12):
            self._client.describe(self._picture(generator), "Is it red? " * 70, DescribeOptions(max_tokens=1))

    def _picture(self, generator: np.random.Generator) -> bytes:
        """Never the same, so that the caches fill and turn over."""
        with Image.open(inputs.PICTURE) as picture:
            picture.rotate(generator.uniform(0, 360)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()


def pictures(server: Server, count: int = 768) -> None:
    """Memory after the cache of pictures is full, which a 30-minute soak only just reaches."""
    generator, sizes = np.random.default_rng(0), []
    with Client(server.grpc_address, resume_seconds=0) as client:
        soak = Soak(server, client, (), ())
        soak.warm(generator)
        (replica,) = inputs.replicas(server, "vlm")
        for index in range(count):
            if index % 3:
                soak.describe(generator)
            else:
                with soak.chat(generator):
                    time.sleep(generator.uniform(0, 0.5))
            sizes.append(inputs.megabytes(replica))
    medians = [round(median(sizes[at : at + 64])) for at in range(0, count, 64)]
    print(f"Megabytes of vlm, the median over each 64 pictures: {medians}")


def run(
    server: Server, recordings: Sequence[Path], seconds: float, text: Sequence[str] = ()
) -> dict[str, object]:
    over, counts, errors = threading.Event(), Counter(), []

    def repeat(work: Callable[[np.random.Generator], None], pause: float, seed: int) -> None:
        generator = np.random.default_rng(seed)
        while True:
            try:
                work(generator)
            except Exception as error:
                errors.append(f"{work.__name__}: {error!r}")
            counts[work.__name__] += 1
            if over.wait(pause):
                return

    with Client(server.grpc_address, resume_seconds=0) as client:
        soak = Soak(server, client, recordings, text or sample_reports(500, 1000, unseen=True))
        if seconds > 60:
            soak.warm(np.random.default_rng(99))
        pauses = [
            (soak.listen, 3),
            (soak.upload, 30),
            (soak.describe, 20),
            (soak.control, 5),
            (soak.speak, 10),
            (soak.cancel, 10),
            (soak.misbehave, 15),
        ]
        threads = [threading.Thread(target=repeat, args=(*pair, seed)) for seed, pair in enumerate(pauses)]
        for thread in threads:
            thread.start()
        samples = []
        while len(samples) < 6 or len(samples) * max(seconds / _SAMPLES, 0.5) < seconds:
            time.sleep(max(seconds / _SAMPLES, 0.5))
            samples.append(inputs.memory(server))
            server.poll()
        over.set()
        for thread in threads:
            thread.join()
    for _ in range(60):  # until the last cancelled work has stopped
        if not any((rows := inputs.metric(server, "kv_rows")).values()):
            break
        time.sleep(0.5)
    sixths = np.array_split(np.array(samples), 6)
    return {
        "rounds": dict(counts),
        "errors": errors,
        "kv_rows": rows,
        "megabytes, the median of each sixth": [
            round(median(sum(s.values()) for s in part)) for part in sixths
        ],
        "by process, the second and the last": {
            name: [round(median(s.get(name, 0) for s in sixths[n])) for n in (1, 5)] for name in samples[-1]
        },
    }
