"""The Pictures section, with a model of tiny random weights."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys

from benchmarks.page.server import LocalServer
from foretell.media.picture import load_picture
from foretell.services.config import ServerOptions, select_applications
from tests.services.harness import vision_model
from tests.writing import least_contrast, writing

# It records each question, and keeps the random model's answers short. With `hold`, none is answered.
SPY = """() => {
    const real = fetch;
    window.sent = [];
    window.fetch = (path, init) => {
        if (!init.body) return real(path, init);
        sent.push(JSON.parse(init.body));
        const { signal } = init;
        if (window.hold) return new Promise((_, fail) => (signal.onabort = () => fail(signal.reason)));
        return real(path, { ...init, body: JSON.stringify({ ...sent.at(-1), max_tokens: 12 }) });
    };
}"""
# As a real camera does, it takes a moment to open, and its first frames are black.
CAMERA = """() => {
    navigator.mediaDevices.getUserMedia = async () => {
        await new Promise((resolve) => setTimeout(resolve, 200));
        const canvas = Object.assign(document.createElement("canvas"), { width: 64, height: 48 });
        const [context, began] = [canvas.getContext("2d"), Date.now()];
        setInterval(() => {
            context.fillStyle = Date.now() - began < 700 ? "black" : "orange";
            context.fillRect(0, 0, 64, 48);
        }, 50);
        return (window.stream = canvas.captureStream());
    };
}"""
GIVE = """const [kind, bytes] = arguments, data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
    const event = new Event(kind, { bubbles: true });
    event.clipboardData = event.dataTransfer = data;
    document.querySelector("#stage").dispatchEvent(event)"""

STORED = """return import("/page/shared/storage.js").then(({ database, result }) =>
    database("foretell-pictures", { conversations: "id" })("readonly", ({ conversations }) =>
        result(conversations.getAll()))
).then((all) => all.map(({ picture, turns }) => [picture.name, ...turns.map((turn) => turn.question)]))"""


@pytest.fixture(scope="module")
def server(pytestconfig):
    options = ServerOptions(applications=select_applications(["vlm"]), model=vision_model(pytestconfig))
    with LocalServer(options) as server:
        yield server


@pytest.fixture
def scripts():
    return SPY, CAMERA


def saved(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def plain(colour, kind="PNG"):
    return saved(Image.new("RGB", (40, 30), colour), kind)


def choose(page, name, data):
    page.upload("#picture", name, data)
    page.expect("#vlm .status", f"Opened {name}")


def ask(page, question):
    page.fill("#question", question, Keys.ENTER)
    page.expect(".turn:last-child .question", question)
    page.expect(".turn:last-child .figures", "tokens a pass")


def last_sent(page):
    """The picture, and the texts."""
    messages = page.js("return sent.at(-1).messages")
    url = messages[0]["content"][0]["image_url"]["url"]
    return base64.b64decode(url.partition(",")[2]), [message["content"][-1]["text"] for message in messages]


def stores(page, *conversations):
    """Wait until the browser holds just these. Each is its picture's name and its questions."""
    page.wait(lambda: page.js(STORED) == list(conversations))


def test_a_conversation_outlives_a_reload_until_it_is_deleted(page):
    page.goto()
    choose(page, "a.png", plain("red"))
    ask(page, "What?")
    stores(page, ["a.png", "What?"])
    shown, answers = page.text("#conversation"), page.texts(".answer")
    page.driver.refresh()
    page.expect("#conversation", shown)
    page.find("#preview")
    ask(page, "Why?")
    assert last_sent(page) == (plain("red"), ["What?", *answers, "Why?"])
    stores(page, ["a.png", "What?", "Why?"])
    page.click("#restart")
    stores(page, ["a.png"])

    page.js("window.hold = true")  # An answer that Delete cuts off must not store anything again.
    page.fill("#question", "Is it?", Keys.ENTER)
    page.click("#delete-picture")
    page.expect("#vlm .status", "Deleted")
    assert page.js(STORED) == [] and not page.texts("#preview, .turn")
    page.driver.refresh()
    page.fill("#question", "What?", Keys.ENTER)
    page.expect("#vlm .error", "Choose a picture")


def test_each_open_tab_has_its_own_conversation_and_none_is_left_behind(page, browser, proxy, scripts):
    def wait_for_one_tab():
        script = "return navigator.locks.query().then(({ held }) => held.length)"
        page.wait(lambda: page.js(script) == 2)  # its captions and its conversation

    page.goto()
    choose(page, "a.png", plain("red"))
    with browser.tab(proxy.address, scripts) as second:
        second.goto()
        choose(second, "b.png", plain("blue"))
        ask(second, "What?")
        stores(second, ["a.png"], ["b.png", "What?"])
    wait_for_one_tab()
    with browser.tab(proxy.address, scripts) as third:
        third.goto()
        third.expect(".question", "What?")
    wait_for_one_tab()
    page.driver.refresh()
    assert page.find("#preview").get_attribute("alt") == "a.png"
    page.click("#delete-picture")
    stores(page)


@pytest.mark.parametrize("scripts", [["() => { delete Navigator.prototype.locks }"]], ids=["plain HTTP"])
def test_without_locks_a_tab_leaves_another_s_conversation_alone(page, browser, proxy, scripts):
    page.goto()
    choose(page, "a.png", plain("red"))
    stores(page, ["a.png"])
    with browser.tab(proxy.address, scripts) as second:
        second.goto()
        choose(second, "b.png", plain("blue"))
        stores(second, ["a.png"], ["b.png"])
        second.click("#delete-picture")
        stores(second, ["a.png"])
    page.driver.refresh()
    assert page.find("#preview").get_attribute("alt") == "a.png"


def test_a_conversation_with_no_room_says_so_and_the_one_before_does_not_return(page):
    page.goto()
    choose(page, "a.png", plain("red"))
    stores(page, ["a.png"])
    page.js("""const put = IDBObjectStore.prototype.put;
        window.makeRoom = () => (IDBObjectStore.prototype.put = put);
        IDBObjectStore.prototype.put = function () { this.transaction.abort() }""")
    choose(page, "b.png", plain("blue"))
    page.expect("#picture-storage-error", "a reload will end it")
    stores(page)
    page.js("makeRoom()")
    ask(page, "What?")
    stores(page, ["b.png", "What?"])
    page.wait(lambda: not page.text("#picture-storage-error"))


def test_a_conversation_lasts_until_another_picture_is_chosen(page):
    page.goto()
    page.find("#question").send_keys(Keys.ENTER)
    page.expect("#vlm .error", "Choose a picture")
    choose(page, "a.png", plain("red"))
    assert not page.text("#vlm .error")
    ask(page, "<b>What?</b>")
    page.upload("#picture", "notes.png", b"not a picture")
    page.expect("#vlm .error", "notes.png is not a picture")
    ask(page, "Why?")
    assert last_sent(page) == (plain("red"), ["<b>What?</b>", page.texts(".answer")[0], "Why?"])
    assert len(page.texts(".turn .speed")) == 2
    assert not page.text("#vlm .error")

    for kind, colour in ("paste", "blue"), ("drop", "green"):
        page.js(GIVE, kind, list(plain(colour)))
        page.expect("#vlm .status", f"Opened {kind}.png")
        assert not page.texts(".turn")
        ask(page, "Now?")
        assert last_sent(page) == (plain(colour), ["Now?"])


def test_a_file_goes_as_it_is_unless_only_the_browser_reads_it(page):
    page.goto()
    choose(page, "scan.tiff", plain("red", "TIFF"))
    page.expect("#stage", "cannot show scan.tiff")
    ask(page, "What?")
    assert last_sent(page)[0] == plain("red", "TIFF")

    image = writing("white", "black")
    choose(page, "no-suffix", saved(image))
    ask(page, "What?")
    assert least_contrast(load_picture(last_sent(page)[0]), image) >= 90


def test_stop_and_a_bad_schema_keep_the_question_and_a_good_schema_shapes_the_answer(page):
    page.goto()
    choose(page, "a.png", plain("red"))
    page.js("window.hold = true")
    page.fill("#question", "Is it?", Keys.ENTER)
    page.click("#stop-answer")
    page.wait(lambda: not page.texts(".turn"))
    page.js("window.hold = false")
    page.click("#schema-choice summary")
    page.fill("#schema", "{")
    page.click("#ask .primary")
    page.expect("#vlm .error", "not valid JSON")
    assert page.find("#question").get_property("value") == "Is it?"
    page.fill("#schema", '{"type": "boolean"}')
    ask(page, "Is it?")
    assert isinstance(json.loads(page.text(".answer")), bool)


def test_the_camera_gives_a_real_frame_at_once_keeps_answering_and_turns_off(page):
    page.goto()
    page.find("#camera")
    page.js(
        """for (const id of ["#camera", "#standing", "#ask .primary"]) document.querySelector(id).click()"""
    )
    page.wait(lambda: page.js("return sent.length") >= 2)
    first = page.js("return sent[0].messages[0].content[0].image_url.url")
    assert np.asarray(load_picture(base64.b64decode(first.partition(",")[2]))).mean() > 100
    assert len(page.texts(".turn")) == 1
    stores(page, ["The camera's frame", "Describe this image."])
    page.click("#camera")
    page.find("#preview")
    assert page.js("return stream.getTracks().map((track) => track.readyState)") == ["ended"]
    page.wait(lambda: not page.texts("#stop-answer"))
    ask(page, "Why?")
    assert len(last_sent(page)[1]) == 3
