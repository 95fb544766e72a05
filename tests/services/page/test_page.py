"""The page and the overlay, in headless Chromium with a WAV file as its microphone."""

import base64
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.answers import encoded, noise
from tests.services.harness import need_programs
from tests.speech import PCM, SENTENCES, pcm, wav

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need_programs("chromium")
    microphone = tmp_path_factory.mktemp("microphone") / "speech.wav"
    microphone.write_bytes(wav(pcm(end=3.5) + bytes(16000)))
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}"]
    flags += [
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--disable-gpu",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser, server):
    """It must end with no error in its scripts, and no request to anywhere else."""
    home, faults = f"http://{server.http_address}", []
    with browser.new_context(base_url=home, viewport={"width": 375, "height": 700}) as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda r: r.url.removeprefix("blob:").startswith(home) or faults.append(r.url))
        yield context.new_page()
    assert not faults


def status(page, section):
    return expect(page.locator(f"#{section} .status"))


def test_the_microphone_is_captioned_by_keyboard_and_saved_as_srt(page):
    page.context.grant_permissions(["microphone"])
    page.goto("/")
    expect(page.locator("#listen")).to_be_enabled()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#finals")).to_contain_text("leave the station")
    page.keyboard.press("Enter")
    status(page, "asr").to_have_text("Stopped.")
    assert all(part in page.inner_text("#asr .figures") for part in ("Latency", " ms", "tokens per pass"))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")  # on a phone
    with page.expect_download() as download:
        page.click("#download")
    assert download.value.path().read_text().startswith("1\n00:00:0")


def test_a_file_a_picture_and_speech(page):
    page.goto("/")
    expect(page.locator("#recording")).to_be_enabled()
    page.set_input_files("#recording", {"name": "a.wav", "mimeType": "audio/wav", "buffer": b"junk " * 99})
    status(page, "asr").to_contain_text("not audio")
    drop = """(bytes) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(bytes), (c) => c.charCodeAt(0))], "b.wav"));
        document.getElementById("asr").dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.fill("#line-width", "20")
    page.fill("#line-count", "1")
    page.evaluate(drop, base64.b64encode(wav(pcm(end=3.5))).decode())
    status(page, "asr").to_have_text("Finished b.wav.")
    expect(page.locator("#finals")).to_have_text(SENTENCES[0])
    with page.expect_download() as download:
        page.click("#download")
    cues = [cue.split("\n") for cue in download.value.path().read_text().strip().split("\n\n")]
    numbers, _, lines = zip(*cues, strict=True)
    assert (" ".join(lines), numbers[-1]) == (SENTENCES[0], str(len(cues)))
    assert max(map(len, lines)) <= 20

    page.press("#question", "Enter")
    status(page, "vlm").to_contain_text("Choose a picture")
    page.set_input_files(
        "#picture", {"name": "a.png", "mimeType": "image/png", "buffer": encoded(noise(8, 8))}
    )
    expect(page.locator("#preview")).to_be_visible()
    page.press("#question", "Enter")
    expect(page.locator("#vlm .figures")).to_contain_text("tokens per pass")

    page.click("#say .primary")
    status(page, "tts").to_contain_text("cannot say 'battery'")
    page.fill("#text", "Open.")
    page.click("#say .primary")
    expect(page.locator("#tts .figures")).to_contain_text("tokens per pass")


def test_the_page_shows_each_error(page):
    models = {"data": [{"id": "a", "application": "asr"}]}
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.goto("/")
    status(page, "vlm").to_contain_text("not running")
    expect(page.locator("#question")).to_be_disabled()
    page.click("#listen")
    status(page, "asr").to_contain_text("microphone is denied")
    page.route("**/v1/models", lambda route: route.abort())
    expect(page.locator("#connection")).to_contain_text("connection to the server is lost")


def test_output_stays_text_and_outlives_the_connection(page):
    def captions(socket):
        def reply(_):
            socket.send(json.dumps({"type": "final", "text": MARKUP, "cues": [], "end": 1}))
            socket.send(json.dumps({"type": "partial", "settled": MARKUP, "tentative": " perhaps"}))

        socket.on_message(reply)
        sockets.append(socket)

    sockets, answer = [], json.dumps({"choices": [{"delta": {"content": MARKUP}}]})
    page.route_web_socket("**/captions", captions)
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {answer}\n\n"))
    page.context.grant_permissions(["microphone", "camera"])
    page.goto("/")
    page.click("#listen")
    expect(page.locator("#settled")).to_have_text(MARKUP)
    expect(page.locator("#tentative")).to_have_css("font-style", "italic")
    sockets[0].close()
    status(page, "asr").to_contain_text("is lost")
    expect(page.locator("#finals p")).to_have_text([MARKUP, f"{MARKUP} perhaps"])
    page.click("#camera")
    expect(page.locator("#video")).to_have_js_property("readyState", 4)
    page.press("#question", "Enter")
    expect(page.locator("#answer")).to_have_text(MARKUP)


def test_the_overlay_follows_its_stream_alone_and_clears(page, own):
    page.goto("/")
    page.fill("#name", "hall")
    expect(page.locator("#overlay")).to_be_visible()
    page.goto(page.get_attribute("#overlay", "href") + "&clear=2")
    expect(page.locator("body")).to_have_attribute("data-state", "ready")
    expect(page.locator("body")).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.evaluate("""() => {
        const box = document.getElementById("window");
        window.seen = [];
        const observer = new MutationObserver(() => seen.push(box.textContent));
        observer.observe(box, { subtree: true, childList: true });
    }""")
    for name, audio in (("other", pcm(8)), ("hall", pcm(end=3.5))):
        list(own.stream([audio], PCM, name=name))
    expect(page.locator("body")).to_have_attribute("data-state", "final")
    expect(page.locator("#window")).to_have_text("")
    seen = [text.strip() for text in page.evaluate("seen")]
    assert (SENTENCES[0] in seen, any("evening" in text for text in seen)) == (True, False)


def test_the_overlay_reconnects_and_limits_its_lines(page):
    def follow(socket):
        sockets.append(socket)
        socket.send(json.dumps({"type": "final", "text": "word " * 200 + MARKUP * (len(sockets) > 1)}))

    sockets = []
    page.route_web_socket("**/overlay?*", follow)
    page.goto("/overlay?stream=a&lines=3&clear=600")
    expect(page.locator("#settled")).to_contain_text("word")
    sockets[0].close()
    expect(page.locator("#settled")).to_contain_text(MARKUP)
    line = page.evaluate("parseFloat(getComputedStyle(document.body).lineHeight)")
    assert page.locator("#window").bounding_box()["height"] == pytest.approx(3 * line, abs=1)
