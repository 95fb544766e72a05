"""An hour of tones through the page, its socket, the gateway, the front door and a replica's gRPC server."""

import random
import time
from statistics import median

from benchmarks.page import tones
from benchmarks.page.browsers import Browser
from benchmarks.page.proxy import Proxy
from benchmarks.page.server import LocalServer
from benchmarks.page.talk import MICROPHONE, Talk, read_cues
from foretell.services.config import ServerOptions

_FAULTS = ("drop",) * 10 + ("stall", "stall", "reload", "restart")
_STEP_SECONDS, _TIMED_SECONDS, _RELOAD_SECONDS = 10, 15, 2

# Speaks at the pace of speech, and gives the milliseconds from each frame until its result is laid out.
_TIME_FRAMES = """const [tones, origin, from, to] = arguments;
return (async () => {
    const delays = [];
    let heard;
    const observer = new MutationObserver(() => {
        document.getElementById("partial").getBoundingClientRect();
        delays.push(performance.now() - heard);
    });
    observer.observe(document.querySelector("#asr .feedback"), { childList: true });
    for (let at = from; at < to - 0.01; at += 0.1) {
        heard = performance.now();
        microphone.hear(tones, origin, at, at + 0.1);
        await new Promise((resolve) => setTimeout(resolve, 100));
    }
    observer.disconnect();
    return delays;
})()"""
_LAST_LINE = """const time = document.querySelector(".line:last-child button")?.textContent ?? "0";
return time.split(":").reduce((seconds, part) => 60 * seconds + Number(part), 0)"""


def _script(seconds: float, generator: random.Random) -> list[tuple[str, float]]:
    """Sentences of 3 to 20 words, and now and then a long silence."""
    words, start = [], 0.5
    while start < seconds:
        sentence = generator.choices(tones.VOCABULARY[:-1], k=generator.randint(3, 20))
        words += tones.script(" ".join(sentence), start)
        is_break = generator.random() < 0.01 and 120 < start < seconds - 120
        start = round(words[-1][1] + (45 if is_break else generator.uniform(1.2, 2.5)), 1)
    return words


def _speak(talk: Talk, until: float) -> None:
    """As fast as the page shows the lines."""
    while talk.now < until:
        talk.speak(min(talk.now + _STEP_SECONDS, until))
        due = max((start for _, start in talk.words if start < talk.now - 2 * _STEP_SECONDS), default=0)
        talk.page.wait(lambda due=due: talk.page.js(_LAST_LINE) >= due - 8)


def _time_frames(talk: Talk) -> float:
    time.sleep(2)  # for the page to finish what was spoken faster
    until = talk.now + _TIMED_SECONDS
    delays = talk.page.js(_TIME_FRAMES, talk.tones_until(until), talk.origin, talk.now, until)
    talk.now = until
    return median(delays)


def _suffer(fault: str, talk: Talk, proxy: Proxy, server: LocalServer, generator: random.Random) -> None:
    page = talk.page
    if fault == "reload":  # The microphone is off meanwhile, so those words are never captured.
        talk.speak(round(talk.now + 0.2, 1))
        page.driver.refresh()
        talk.words = [word for word in talk.words if not talk.now <= word[1] < talk.now + _RELOAD_SECONDS]
        talk.now += _RELOAD_SECONDS
        return
    if fault == "restart":
        server.close()
    elif fault == "stall":
        proxy.stall()
    else:
        proxy.down = True
        proxy.drop()
    talk.speak(talk.now + (60 if fault == "restart" else generator.randint(1, 20)))
    if fault != "stall":
        page.expect("#asr .feedback .error", "Still recording")
    proxy.down = False
    if fault == "restart":
        server.start()


def measure(browser: Browser, seconds: float) -> None:
    generator, began = random.Random(0), time.monotonic()
    words = _script(seconds, generator)
    with (
        LocalServer(ServerOptions(applications={"asr": tones.__name__})) as server,
        Proxy(server.http_address) as proxy,
        browser.tab(proxy.address, [MICROPHONE]) as page,
    ):
        page.goto()
        page.click("#listen")
        _speak(talk := Talk(page, words), 20)
        first = _time_frames(talk)
        for number, fault in enumerate(generator.sample(_FAULTS, len(_FAULTS)), 1):
            due = talk.now + (seconds - 60 - talk.now) / (len(_FAULTS) + 2 - number)
            _speak(talk, round(next(start for _, start in words if start > due) + 0.1, 1))  # within a word
            _suffer(fault, talk, proxy, server, generator)
        _speak(talk, talk.end - _TIMED_SECONDS)
        last = _time_frames(talk)
        page.click("#listen")
        page.expect("#asr .status", "Stopped.")
        saving = time.monotonic()
        cues = read_cues(page.download("#save-srt", ".srt"))
        saved, errors = time.monotonic(), talk.errors(cues)
        page.driver.refresh()
        page.click(".line button")
        page.find(".line.playing")
        stored = page.js("return navigator.storage.estimate()")["usage"]
        faults = ", ".join(f"{_FAULTS.count(fault)} {fault}" for fault in dict.fromkeys(_FAULTS))
        print(f"{talk.end / 60:.1f} minutes in {saving - began:.0f} s; faults: {faults}")
        print(f"SRT: all {len(talk.words)} captured words, once and in order, in {len(cues)} cues")
        print(f"A cue's start from its first word: median {median(errors):.3f} s, most {max(errors):.3f} s")
        print(f"From a frame to its words on the page: {first:.1f} ms at the start, {last:.1f} ms at the end")
        print(f"Saving took {saved - saving:.1f} s. The browser stores {stored / 1e6:.0f} MB")
