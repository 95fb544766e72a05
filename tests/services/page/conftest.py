"""Each test that takes `page` runs in Chromium and in Firefox, behind a proxy and with storage of its own.

The `server` needs no Ray, and has only the stand-in recognizer. A module overrides it to serve other models.
"""

import pytest

from benchmarks.page import browsers, tones
from benchmarks.page.proxy import Proxy
from benchmarks.page.server import LocalServer
from foretell.services.config import Access, ServerOptions
from tests.services.harness import need_programs

KEY = "/second+key/for+the/tests0A="


@pytest.fixture(scope="session", params=browsers.PROGRAMS)
def browser(request):
    need_programs(*browsers.PROGRAMS[request.param])
    with browsers.launch(request.param) as browser:
        yield browser


@pytest.fixture(scope="module")
def server():
    with LocalServer(ServerOptions(applications={"asr": tones.__name__})) as server:
        yield server


@pytest.fixture(scope="module")
def server_with_key(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEY)
    options = ServerOptions(applications={"asr": tones.__name__}, access=Access(api_keys_file=str(keys)))
    with LocalServer(options) as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server.http_address) as proxy:
        yield proxy


@pytest.fixture
def scripts():
    """JavaScript functions that run before the page's own. A module may override this."""
    return ()


@pytest.fixture
def page(browser, proxy, scripts):
    with browser.tab(proxy.address, scripts) as page:
        yield page
