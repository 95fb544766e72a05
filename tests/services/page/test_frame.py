"""The frame: keys, the order of the sections, the connection, and what makes the page usable by everyone."""

from dataclasses import replace

import pytest
from selenium.webdriver import Keys

from tests.services.page.conftest import KEY


@pytest.fixture(scope="module")
def server(server_with_key):
    return server_with_key


def enter(page):
    page.goto()
    page.fill("#key", KEY, Keys.ENTER)
    page.expect("#connection", "Connected")


def test_a_wrong_key_is_told_from_no_key_and_the_right_one_outlives_a_reload(page):
    page.goto()
    page.expect("#key-form", "needs an API key")
    assert not page.text("#key-error")
    for wrong in (KEY[1:], "pässword"):
        page.fill("#key", wrong, Keys.ENTER)
        page.expect("#key-error", "does not accept that key")
    page.fill("#key", f" {KEY} ", Keys.ENTER)
    page.expect("#connection", "Connected")
    assert not page.text("#key-form")
    page.driver.refresh()
    page.expect("#asr .model", "tones")


def test_running_sections_come_first_and_the_others_say_how_to_start(page, proxy, server, monkeypatch):
    enter(page)
    assert page.texts("nav a") == page.texts("section h2") == ["Captions", "Pictures", "Voice", "Robots"]
    assert page.texts("section .start code") == [f"foretell serve asr {app}" for app in ("vlm", "tts", "vla")]
    assert len(page.texts("section .body")) == 1

    proxy.down = True
    proxy.drop()
    page.expect("#connection", "No connection")
    monkeypatch.setattr(
        server.services["asr"], "application", replace(server.services["asr"].application, name="tts")
    )
    proxy.down = False
    page.expect("#asr .start", "foretell serve tts asr")
    assert page.texts("nav a") == page.texts("section h2") == ["Voice", "Captions", "Pictures", "Robots"]
    monkeypatch.undo()
    page.expect("#asr .model", "tones")


def test_the_model_that_writes_the_finals_is_named_first(page, server, monkeypatch):
    monkeypatch.setattr(server.services["asr"], "final_model", "parakeet")
    enter(page)
    page.expect("#asr .model", "parakeet + tones")


def test_every_control_has_a_name_and_fits_a_phone(page):
    page.resize(340, 700)
    enter(page)
    page.js("""for (const section of document.querySelectorAll("section")) section.classList.add("running");
        for (const details of document.querySelectorAll("details")) details.open = true""")
    controls = page.js("""return [...document.querySelectorAll("a, button, input, select, textarea")]
        .filter((control) => control.checkVisibility())""")
    assert len(controls) > 10
    assert [each.get_attribute("outerHTML") for each in controls if not each.accessible_name.strip()] == []
    assert page.js("return document.documentElement.scrollWidth") <= 340
