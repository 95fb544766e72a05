"""The Captions section. The recognizer is a stand-in whose words are tones, so each word's time is known."""

import threading

import numpy as np
import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from benchmarks.page import tones
from benchmarks.page.talk import MICROPHONE, Talk, read_cues
from foretell import Final
from tests.speech import wav

LINES = [
    "the morning train is ready.",
    "it follows a river.",
    "by evening all can see ocean.",
    "gulls circle.",
]
WORDS = tones.script(" ".join(LINES))  # The lines start at 0.5, 3.5, 6.1 and 9.5 s.
STATUS, ERROR = "#asr .status", "#asr .feedback .error"


@pytest.fixture
def scripts():
    return [MICROPHONE]


@pytest.fixture
def talk(page):
    """The microphone is on, and the page is in the middle of the second line."""
    page.goto()
    page.click("#listen")
    (talk := Talk(page, WORDS)).speak(4.3)
    page.expect("#partial", "it follows")
    return talk


def shows(page, lines):
    page.wait(lambda: page.texts(".line p") == lines)


def finish(talk):
    """Stop. The SRT must have each word once, at its time."""
    talk.page.click("#listen")
    talk.page.expect(STATUS, "Stopped.")
    assert max(talk.errors(read_cues(talk.page.download("#save-srt", ".srt")))) < 0.3
    assert not talk.page.text("#asr .error")


def caption_file(page, words=WORDS):
    page.goto()
    page.upload("#recording", "talk.wav", wav(tones.sound(words)))
    page.expect(STATUS, "Finished talk.wav.")


def cut(proxy):
    proxy.down = True
    proxy.drop()


def test_a_drop_and_a_restart_lose_no_word_and_move_no_time(page, talk, proxy, server):
    cut(proxy)
    page.expect(ERROR, "Still recording")
    talk.speak(7.0)
    # With no server, all that is on the page can still be saved.
    assert [cue.text for cue in read_cues(page.download("#save-srt", ".srt"))] == [LINES[0], "it follows"]
    page.expect("#save-status", "Without the server")
    proxy.down = False
    page.expect("#partial", "by evening")
    resumed = server.services["asr"].calls[-1]
    assert (2.4 < resumed.start < 3.5, [final.text for final in resumed.earlier]) == (True, LINES[:1])
    assert read_cues(page.download("#save-srt", ".srt"))[-1].text.split()[-3:-1] == ["by", "evening"]

    server.close()
    try:
        page.expect(ERROR, "Still recording")
        talk.speak()
    finally:
        server.start()
    shows(page, LINES)
    finish(talk)
    page.expect("#asr .figures", "2.00 tokens a pass")


def test_a_stall_either_way_is_told_and_mended_and_stop_works(page, talk, proxy):
    page.js(
        """window.told = new Set();
        const error = document.querySelector(arguments[0]);
        new MutationObserver(() => told.add(error.textContent)).observe(error, { childList: true })""",
        ERROR,
    )
    proxy.stall(to_client=False)
    talk.speak(7.0)
    page.expect("#partial", "by evening")
    assert "stalled" in page.js("const all = [...told].join(); told.clear(); return all")
    proxy.stall()
    talk.speak()
    page.click("#listen")
    page.expect("#listen", "Start microphone")
    assert not page.js("return microphone.isOn()")
    page.expect(STATUS, "Stopped.")
    assert "stalled" in page.js("return [...told].join()")
    shows(page, LINES)


def test_a_reload_and_back_keep_the_captions_the_name_and_the_clock(page, talk, proxy):
    page.fill("#name", "hall", Keys.TAB)
    talk.speak(5.1)  # The second line has been said, and has no final yet.
    page.expect("#partial", "river")
    page.driver.refresh()
    talk.now = 6.0  # The microphone was off meanwhile, and opens again by itself.
    talk.speak()
    shows(page, LINES)
    finish(talk)
    page.goto("/livez")
    page.driver.back()
    shows(page, LINES)
    assert page.find("#name").get_property("value") == "hall"
    assert page.text("#listen") == "Start microphone"


# After a reload, the stored captions do not open until the test calls `proceed`.
SLOW_TO_LOAD = """() => {
    if (performance.getEntriesByType("navigation")[0]?.type !== "reload") return;
    const request = navigator.locks.request.bind(navigator.locks);
    const allowed = new Promise((resolve) => (window.proceed = resolve));
    navigator.locks.request = (name, _, hold) => allowed.then(() => request(name, hold));
}"""


@pytest.mark.parametrize("scripts", [(MICROPHONE, SLOW_TO_LOAD)], ids=["slow"])
def test_words_that_are_said_while_the_page_loads_again_are_kept(page, talk):
    talk.speak(5.1)
    page.expect("#partial", "river")
    page.driver.refresh()
    talk.now = 6.0
    talk.speak(9.0)
    assert not page.texts(".line")
    page.js("proceed()")
    talk.speak()
    shows(page, LINES)
    finish(talk)
    page.driver.refresh()
    page.js("proceed()")
    shows(page, LINES)
    assert page.text("#listen") == "Start microphone" and not page.js("return microphone.isOn()")


# The page's waits of a minute end when the test calls `aMinutePasses`.
MINUTES = """() => {
    const [real, waiting] = [setTimeout, []];
    window.setTimeout = (call, ms, ...rest) => (ms === 60000 ? -waiting.push(call) : real(call, ms, ...rest));
    window.aMinutePasses = () => waiting.forEach((call) => call());
}"""


@pytest.mark.parametrize("scripts", [(MICROPHONE, SLOW_TO_LOAD, MINUTES)], ids=["stuck"])
def test_the_microphone_does_not_stay_on_in_a_page_that_fails_to_load(page, talk):
    talk.speak(5.1)
    page.driver.refresh()
    page.wait(lambda: page.js("return microphone.isOn()"))
    page.js("aMinutePasses()")
    page.wait(lambda: not page.js("return microphone.isOn()"))


@pytest.mark.parametrize("drift", [0.5, 0.09, -0.09, -0.35, 30])
def test_times_follow_the_clock_when_the_microphone_loses_or_gains_samples(page, talk, drift):
    talk.speak(5.1)
    talk.origin += 1000 * drift
    talk.speak()
    shows(page, LINES)
    cues = read_cues(page.download("#save-srt", ".srt"))
    assert (cues[-1].text, cues[-1].start) == (LINES[-1], pytest.approx(9.5 + drift, abs=0.06))


def test_a_bad_file_keeps_the_captions_and_cleared_ones_come_back(page):
    caption_file(page)
    page.upload("#recording", "<b>notes.wav", b"junk " * 99)
    page.expect(ERROR, "Cannot caption <b>notes.wav")
    shows(page, LINES)
    page.click("#clear")
    shows(page, [])
    assert not page.text(ERROR)
    page.press(Keys.ENTER)  # The focus is on the button that undoes it.
    shows(page, LINES)

    page.js(
        """const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(arguments[0])], "cut.wav"));
        document.getElementById("asr").dispatchEvent(new DragEvent("drop", { dataTransfer }))""",
        list(wav(tones.sound(tones.script("boats wait.", 0.1)))[:-9000]),
    )
    page.expect(ERROR, "truncated")
    shows(page, ["boats wait."])
    page.driver.refresh()
    page.click("#earlier summary")
    page.click("#earlier .open")
    shows(page, LINES)
    page.expect("#earlier-list", "cut.wav")
    page.js("window.confirm = () => true")
    page.click("#earlier .delete")
    page.wait(lambda: not page.text("#earlier"))


def test_a_file_shows_its_progress_and_resumes(page, server, monkeypatch):
    stream, going = server.services["asr"].stream, threading.Event()

    def held_after_a_final(*arguments, **options):
        for event in stream(*arguments, **options):
            yield event
            if isinstance(event, Final):
                going.wait()

    monkeypatch.setattr(server.services["asr"], "stream", held_after_a_final)
    try:
        page.goto()
        page.upload("#recording", "talk.wav", wav(tones.sound(WORDS)))
        shows(page, LINES[:1])
        assert 0.2 < page.find("#progress").get_property("value") < 0.3
        page.click("#listen")
        page.find("#resume")
    finally:
        going.set()
    page.driver.refresh()
    page.expect(STATUS, "Finished talk.wav.")
    assert max(Talk(page, WORDS).errors(read_cues(page.download("#save-vtt", ".vtt")))) < 0.3


def test_a_line_is_heard_corrected_by_keyboard_and_saved_as_text_and_not_markup(page):
    caption_file(page, tones.script(f"{LINES[0]} {LINES[1]} lights {tones.MARKUP}."))
    page.js("""const start = AudioBufferSourceNode.prototype.start;
        AudioBufferSourceNode.prototype.start = function () {
            window.played = Array.from(this.buffer.getChannelData(0), (x) => Math.round(32768 * x));
            start.call(this);
        }""")
    page.click(".line:nth-child(2) p")
    played = np.array(page.wait(lambda: page.js("return window.played")), "<i2").tobytes()
    assert 1.5 < len(played) / 32000 < 2 and 3.2 < tones.sound(WORDS).find(played) / 32000 < 3.5

    page.press(Keys.ESCAPE, Keys.UP, Keys.TAB)
    page.js("getSelection().selectAllChildren(document.activeElement)")
    page.press("The <i>evening</i> train is ready.", Keys.ENTER, Keys.DOWN, Keys.TAB, "mistake", Keys.ESCAPE)
    lines = ["The <i>evening</i> train is ready.", LINES[1], f"lights {tones.MARKUP}."]
    page.driver.refresh()
    shows(page, lines)
    assert page.download("#save-txt", ".txt").decode().splitlines() == lines

    page.fill("#line-width", "5")
    page.click("#save-vtt")
    page.expect("#save-error", "Line width must be between 10 and 200")
    page.fill("#line-width", "20")
    page.fill("#line-count", "1")
    cues = read_cues(page.download("#save-vtt", ".vtt"))
    assert (cues[0].text, cues[1].text) == ("The &lt;i&gt;evening&lt;/i&gt;", "train is ready.")
    assert not page.text("#save-error")


def test_a_language_is_chosen_by_name_even_while_listening(page, talk, server):
    page.wait(lambda: len(Select(page.find("#language")).options) > 1)
    choice = Select(page.find("#language"))
    assert [option.text for option in choice.options] == [
        "Automatic",
        "English",
        "French",
        "German",
        "Javanese",
    ]
    choice.select_by_visible_text("German")
    talk.speak()
    finish(talk)
    assert server.services["asr"].calls[-1].options.languages == ("de",)


def test_a_second_tab_has_its_own_captions_and_is_told_that_the_name_is_in_use(page, browser, proxy, scripts):
    page.goto()
    page.fill("#name", "hall")
    page.click("#listen")
    (talk := Talk(page, WORDS)).speak(3.2)
    shows(page, LINES[:1])
    # Silence keeps the first stream open.
    page.js(
        "let at = 3.2; setInterval(() => microphone.hear([], arguments[0], at, (at += 0.1)), 500)",
        talk.origin,
    )
    with browser.tab(proxy.address, scripts) as second:
        second.goto()
        second.click("#earlier summary")
        second.click("#earlier .open")
        second.expect(ERROR, "open in another tab")
        second.click("#listen")
        Talk(second, tones.script("boats wait.")).speak()
        second.expect("#name-error", "Another stream is named “hall”")
        shows(second, ["boats wait."])
    shows(page, LINES[:1])
    assert not page.text("#asr .error")


def test_full_storage_costs_the_sound_first_and_the_text_is_never_lost_unannounced(page, talk):
    page.js("""window.full = ["sound"];
        const put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = function (value) {
            if (!full.includes(this.name)) return put.call(this, value);
            this.transaction.abort();
            throw new DOMException("", "QuotaExceededError");
        }""")
    talk.speak(7.0)
    page.expect("#storage-error", "The text is kept")
    page.click(".line button")  # The oldest sound has made way.
    page.expect(ERROR, "no room to keep the sound")
    page.js("full.push('lines')")
    talk.speak()
    page.expect("#storage-error", "Save them before you leave")
    assert not page.js("return dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    page.click("#listen")
    page.click("#clear")
    page.click("#undo")
    shows(page, LINES)
    page.js("full.pop()")
    page.expect("#storage-error", "The text is kept")
    page.driver.refresh()
    shows(page, LINES)


@pytest.mark.parametrize("scripts", [()])
def test_the_real_worklet_captures_by_keyboard_and_a_denial_is_named(page):
    page.goto()
    page.js(
        "navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException('', 'NotAllowedError'))"
    )
    page.find("#listen").send_keys(Keys.ENTER)
    page.expect(ERROR, "microphone is denied")
    page.js(
        """navigator.mediaDevices.getUserMedia = async () => {
            const context = new AudioContext({ sampleRate: 48000 });
            const destination = context.createMediaStreamDestination();
            const tone = new OscillatorNode(context, { frequency: arguments[0] });
            tone.connect(destination);
            tone.start();
            return destination.stream;
        }""",
        tones.pitch("river"),
    )
    page.press(Keys.ENTER)
    page.expect("#partial", "river")
    page.press(Keys.ENTER)
    page.expect(STATUS, "Stopped.")
    assert "river" in page.text(".line p") and not page.text(ERROR)


@pytest.mark.parametrize("scripts", [()])
def test_the_browsers_own_microphone_goes_on_after_a_reload_without_a_click(page):
    page.goto()
    page.click("#listen")
    page.expect(STATUS, "Listening")
    page.driver.refresh()
    page.expect(STATUS, "Listening")
