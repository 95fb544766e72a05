"""Real speech in real time, through the page's own audio worklet, to the default model.

The SRT is compared with the words of an unbroken stream of the same audio.
"""

import base64
import difflib
import json
import os
import random
import re
import time
from pathlib import Path
from statistics import median

import jiwer
import numpy as np

from benchmarks.page.browsers import Browser, Page
from benchmarks.page.proxy import Proxy
from benchmarks.page.server import LocalServer
from benchmarks.page.talk import Cue, read_cues
from foretell import AudioFormat, Client, TranscribeOptions, Transcript
from foretell.api.options import SAMPLE_RATE
from foretell.media.source import read_samples
from foretell.media.subtitles import format_subtitles
from foretell.services.config import ServerOptions

_FAULTS = {0.1: "drop", 0.2: "drop", 0.3: "stall", 0.45: "reload", 0.55: "drop", 0.65: "restart", 0.9: "drop"}
"""By the share of the talk that has passed."""
_RESTART_SECONDS = 10
_TimeError = tuple[float, float]  # its size, and its place in the talk

# A microphone in a room where the talk goes on by the clock. What a busy or reloading browser misses is lost.
_ROOM = """() => {
    const openDevice = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async (constraints) => {
        window.device = await openDevice(constraints);  // Only a page with one may start audio unasked.
        const samples = new Float32Array(await (await caches.match("/talk")).arrayBuffer());
        const buffer = new AudioBuffer({ length: samples.length, sampleRate: 16000 });
        buffer.copyToChannel(samples, 0);
        const context = new AudioContext({ sampleRate: 16000, latencyHint: "playback" });
        const destination = context.createMediaStreamDestination();
        let [source, offset] = [null, -Infinity];
        const follow = () => {
            const now = (Date.now() - sessionStorage.began) / 1000;
            if (now - context.currentTime - offset < 0.1) return;
            source?.stop();
            (source = new AudioBufferSourceNode(context, { buffer })).connect(destination);
            source.start(0, now);
            offset = now - context.currentTime;
        };
        sessionStorage.began ??= Date.now();
        context.resume().then(follow);
        setInterval(follow, 200);
        return destination.stream;
    };
}"""
_KEEP_TALK = """const bytes = Uint8Array.from(atob(arguments[0]), (letter) => letter.charCodeAt(0));
return caches.open("talk").then((cache) => cache.put("/talk", new Response(bytes)))"""
_RECORDING = """return import("/page/captions/store.js").then(async (store) => {
    const [state, lines] = await store.load((await store.list())[0].id);
    return [state.takes, (state.origin - sessionStorage.began) / 1000, lines.flatMap((line) => line.words)];
})"""


def _talk(folder: Path, seconds: float) -> tuple[np.ndarray, str]:
    rows = [*map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())]
    pause, parts, texts = np.zeros(SAMPLE_RATE, np.float32), [], []
    for row in random.Random(0).sample(rows, len(rows)):
        if sum(map(len, parts)) < seconds * SAMPLE_RATE:
            parts += [pause, read_samples(folder / row["audio"])]
            texts.append(row["text"])
    return np.concatenate([*parts, pause]), " ".join(texts)


def _spoken(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def _suffer(fault: str, page: Page, proxy: Proxy, server: LocalServer) -> None:
    if fault == "reload":
        page.driver.refresh()
    elif fault == "stall":
        proxy.stall()
    elif fault == "restart":
        server.close()
        time.sleep(_RESTART_SECONDS)
        server.start()
    else:
        proxy.down = True
        proxy.drop()
        time.sleep(1)
        proxy.down = False


def measure(browser: Browser, folder: Path, seconds: float) -> None:
    os.nice(5)  # The browser has started, and its audio must not wait for the model on a small machine.
    samples, text = _talk(folder, seconds)
    seconds = len(samples) / SAMPLE_RATE
    with (
        LocalServer(ServerOptions()) as server,
        Proxy(server.http_address) as proxy,
        browser.tab(proxy.address, [_ROOM]) as page,
    ):
        page.goto()
        page.js(_KEEP_TALK, base64.b64encode(samples.tobytes()).decode())
        page.click("#listen")
        began = time.monotonic()
        page.expect("#asr .status", "Listening")
        for share, fault in _FAULTS.items():
            time.sleep(max(began + share * seconds - time.monotonic(), 0))
            _suffer(fault, page, proxy, server)
        time.sleep(max(began + seconds + 1 - time.monotonic(), 0))
        page.click("#listen")
        page.expect("#asr .status", "Stopped.")
        cues = read_cues(page.download("#save-srt", ".srt"))
        takes, origin, words = page.js(_RECORDING)
        with Client(server.grpc_address) as client:
            events = client.stream(
                [samples.tobytes()], AudioFormat(encoding="f32le"), TranscribeOptions(words=True)
            )
            unbroken = Transcript.from_events(events)
    faults = [*_FAULTS.values()]
    print(f"{seconds:.0f} s; faults:", ", ".join(f"{faults.count(f)} {f}" for f in dict.fromkeys(faults)))
    spans = [[origin + take[edge] / SAMPLE_RATE for edge in ("start", "end")] for take in takes]
    print("The microphone was on for", ", ".join(f"{start:.1f} to {end:.1f} s" for start, end in spans))
    for name, side, zero in (
        ("An unbroken stream's SRT", read_cues(format_subtitles(unbroken, "srt").encode()), 0.0),
        ("The page's SRT", cues, origin),
    ):
        errors = 100 * jiwer.wer(*(" ".join(_spoken(t)) for t in (text, " ".join(cue.text for cue in side))))
        print(f"{name}: errors {errors:.1f}% of {len(_spoken(text))} words")
        changes, times = _compare(side, zero, unbroken)
        print(*changes, f"  {len(times)} cues' starts from their first words: {_summary(times)}", sep="\n")
    _, times = _compare([Cue(start, end, word) for word, start, end in words], origin, unbroken)
    print(f"  {len(times)} words' starts, before the cue rules: {_summary(times)}")


def _compare(cues: list[Cue], origin: float, unbroken: Transcript) -> tuple[list[str], list[_TimeError]]:
    """How the cues' words and starts differ from the unbroken stream's. `origin` is their zero."""
    heard = [(part, word.start) for word in unbroken.words for part in _spoken(word.word)]
    written = [(part, None if n else cue.start) for cue in cues for n, part in enumerate(_spoken(cue.text))]
    sides, changes, errors = [[word for word, _ in side] for side in (heard, written)], [], []
    for tag, first, last, start, stop in difflib.SequenceMatcher(None, *sides, autojunk=False).get_opcodes():
        if tag == "equal":
            pairs = zip(heard[first:last], written[start:stop], strict=True)
            errors += [(abs(shown + origin - at), at) for (_, at), (_, shown) in pairs if shown is not None]
        else:
            at, was, became = heard[min(first, len(heard) - 1)][1], sides[0][first:last], sides[1][start:stop]
            changes.append(f"  at {at:5.1f} s, {' '.join(was)!r} became {' '.join(became)!r}")
    return changes, errors


def _summary(errors: list[_TimeError]) -> str:
    worst = ", ".join(f"{error:.2f} s at {at:.0f} s" for error, at in sorted(errors, reverse=True)[:3])
    return f"median {median(error for error, _ in errors):.2f} s; most {worst}"
