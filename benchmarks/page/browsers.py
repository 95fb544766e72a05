"""Headless Chromium and Firefox, with a fake microphone and camera, that contact nothing but loopback."""

import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.remote.webdriver import WebDriver
from selenium.webdriver.remote.webelement import WebElement

T = TypeVar("T")

PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
"""Each browser and its driver. Selenium is given both, so that it downloads neither."""

_CHROMIUM_FLAGS = (
    "--headless",
    "--no-sandbox",  # It cannot run as root with one.
    "--disable-gpu",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# geckodriver's own profile turns off more of the updates, reports and lists.
_FIREFOX_PREFERENCES: dict[str, str | int | bool] = {
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": True,
    "media.navigator.permission.fake": True,  # so that, as with a real microphone, the page may start audio
    "media.cubeb.force_mock_context": True,  # Without a sound card, no AudioContext would run.
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "network.proxy.type": 0,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.update.auto": False,
    "app.normandy.enabled": False,
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "browser.region.network.url": "",
    "dom.push.connection.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    # With one process for all pages, each opens several times sooner.
    "fission.autostart": False,
    "dom.ipc.processCount": 1,
    "dom.ipc.keepProcessesAlive.web": 1,
    "dom.ipc.processPrelaunch.enabled": False,
}
_RECORD_FAULTS = """() => {
    const record = (fault) => (window.name += `${fault}\\n`);  // A window's name outlives a reload.
    addEventListener("error", (event) => record(`${event.message} at ${event.filename}:${event.lineno}`));
    addEventListener("unhandledrejection", ({ reason }) => record(`${reason} ${reason?.stack}`));
    addEventListener("securitypolicyviolation", (event) => record(`blocked ${event.blockedURI}`));
}"""
_PATIENCE_SECONDS = 30


@contextlib.contextmanager
def launch(name: str, flags: Sequence[str] = ()) -> Iterator["Browser"]:
    """`flags` are more of Chromium's."""
    program, driver = map(shutil.which, PROGRAMS[name])
    with tempfile.TemporaryDirectory() as folder:
        options: Any
        if name == "chromium":
            options, service, start = webdriver.ChromeOptions(), webdriver.ChromeService, webdriver.Chrome
            options.arguments.extend([*_CHROMIUM_FLAGS, *flags])
            options.add_experimental_option("prefs", {"download.default_directory": folder})
        else:
            options, service, start = webdriver.FirefoxOptions(), webdriver.FirefoxService, webdriver.Firefox
            options.arguments.append("-headless")
            options.preferences.update({**_FIREFOX_PREFERENCES, "browser.download.dir": folder})
        options.binary_location, options.enable_bidi = program, True
        with start(options=options, service=service(driver)) as started:
            started.script.add_preload_script(_RECORD_FAULTS)
            yield Browser(name, started, Path(folder))


class Browser:
    def __init__(self, name: str, driver: WebDriver, folder: Path) -> None:
        self.name, self.driver, self.folder = name, driver, folder

    @contextlib.contextmanager
    def tab(self, address: str, scripts: Sequence[str] = ()) -> Iterator["Page"]:
        """A tab for the server at `address`. Each of `scripts` is a function to run before each page's own.

        The tab must end with no error in its scripts, and with nothing blocked by the page's own policy.
        """
        driver = self.driver
        with contextlib.ExitStack() as stack:
            stack.callback(driver.switch_to.window, driver.current_window_handle)
            driver.switch_to.new_window("tab")
            page = Page(self, address)
            stack.callback(driver.browsing_context.close, page.handle)
            for script in scripts:
                driver.script.add_preload_script(script, contexts=[page.handle])
            page.resize(1100, 900)
            yield page
            driver.switch_to.window(page.handle)
            assert not (faults := page.js("return window.name")), faults


class Page:
    """The open tab. Elements are named by CSS selectors, and an action waits until its element is usable."""

    def __init__(self, browser: Browser, address: str) -> None:
        self.browser, self.driver, self.address = browser, browser.driver, address
        self.handle = self.driver.current_window_handle

    def goto(self, path: str = "/") -> None:
        self.driver.get(path if "://" in path else f"http://{self.address}{path}")

    def front(self) -> None:
        """Come back to this tab from another."""
        self.driver.switch_to.window(self.handle)

    def resize(self, width: int, height: int) -> None:
        self.driver.browsing_context.set_viewport(self.handle, {"width": width, "height": height})

    def js(self, body: str, *arguments: object) -> Any:
        """Run a function's body, which has `arguments`. A promise that it returns is awaited."""
        return self.driver.execute_script(body, *arguments)

    def wait(self, condition: Callable[[], T], seconds: float = _PATIENCE_SECONDS) -> T:
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            if time.monotonic() > deadline:
                shown = self.js("return `${window.name}\\n${document.body.innerText.slice(-3000)}`")
                raise TimeoutError(f"the page shows:\n{shown}")
            time.sleep(0.1)
        return result

    def texts(self, selector: str) -> list[str]:
        """Of the elements that are shown."""
        return self.js(f"return {_shown(selector)}.map((element) => element.textContent)")

    def text(self, selector: str) -> str:
        return " ".join(" ".join(self.texts(selector)).split())

    def expect(self, selector: str, text: str) -> None:
        """Wait until it is shown and holds this text."""
        self.wait(lambda: text in self.text(selector))

    def find(self, selector: str) -> WebElement:
        script = f"""const found = {_shown(selector)}.find((element) => !element.matches(":disabled"));
            found?.scrollIntoView({{ block: "center", behavior: "instant" }});
            return found"""
        return self.wait(lambda: self.js(script))

    def click(self, selector: str) -> None:
        self.find(selector).click()

    def fill(self, selector: str, *keys: str) -> None:
        (element := self.find(selector)).clear()
        element.send_keys(*keys)

    def press(self, *keys: str) -> None:
        """Type into whatever has the focus. Selenium's `Keys` names the special ones."""
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def upload(self, selector: str, name: str, data: bytes) -> None:
        self.wait(lambda: self.js("return document.querySelector(`${arguments[0]}:enabled`)", selector))
        (path := Path(tempfile.mkdtemp(dir=self.browser.folder), name)).write_bytes(data)
        self.driver.find_element(By.CSS_SELECTOR, selector).send_keys(str(path))

    def download(self, selector: str, suffix: str) -> bytes:
        """Click, and return the file with this suffix that the browser saves."""
        self.click(selector)
        saved = self.wait(lambda: [p for p in self.browser.folder.glob(f"*{suffix}") if p.stat().st_size])
        data = saved[0].read_bytes()
        saved[0].unlink()
        return data


def _shown(selector: str) -> str:
    return f"[...document.querySelectorAll({json.dumps(selector)})].filter((e) => e.checkVisibility())"
