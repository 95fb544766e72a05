"""The one way to start Ray, for the product, the tests and the benchmarks.

Ray runs under a child process, the driver, in a session of its own. The caller's environment and
signal handlers stay as they were, and whichever of the two dies first, the other clears up.
"""

import contextlib
import dataclasses
import ipaddress
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foretell.api import errors
from foretell.api.errors import UnavailableError
from foretell.api.options import ModelOptions
from foretell.services import environment, notices, ports, processes
from foretell.services.config import LOADED, LOOPBACK, ServerOptions, join_address

logger = logging.getLogger(__name__)

_DRIVER_LOG = "driver.log"
_POLL_SECONDS = 0.2
_STOP_SECONDS = 5.0


class Stopped(Exception):
    """The server was told to stop before it was ready."""


class Server:
    """A running server, as `launch` gives it."""

    def __init__(
        self,
        options: ServerOptions,
        folder: Path,
        driver: "subprocess.Popen[bytes]",
        follower: notices.Follower,
    ) -> None:
        self.grpc_address = join_address(options.host, options.grpc_port)
        self.http_address = join_address(options.host, options.http_port)
        self.pid = driver.pid
        """The driver's, which leads the session that holds all of Ray's processes."""
        self.folder = folder
        """Ray's logs and sockets. It is removed when the server stops."""
        self._driver = driver
        self._follower = follower
        self._ready = False

    def wait(self, stop: threading.Event) -> None:
        """Pass the server's log records on to `logging` until `stop` is set. Raises if the server dies."""
        while not stop.is_set():
            self.poll()
            time.sleep(_POLL_SECONDS)  # Not `stop.wait`, whose lock a signal handler could deadlock on.

    def poll(self) -> None:
        """One round of `wait`."""
        stopped = self._driver.poll() is not None
        for notice in self._follower.read():
            if notice.ready:
                self._ready = True
            elif notice.error and not self._ready:
                raise getattr(errors, notice.error, errors.ForetellError)(notice.message)
            else:
                logging.getLogger(notice.logger).log(notice.level, "%s", notice.message)
        if stopped:
            lines = (self.folder / _DRIVER_LOG).read_text(errors="replace").strip().splitlines()
            raise UnavailableError(f"Ray stopped: {lines[-1] if lines else 'its driver was killed'}")


@contextlib.contextmanager
def launch(options: ServerOptions, stop: threading.Event | None = None) -> Iterator[Server]:
    """Start a server, give it once every model is warm, and leave nothing of it behind."""
    with contextlib.ExitStack() as stack:
        ip = ports.resolve(options.host)
        wanted = [(ip, options.grpc_port), (ip, options.http_port), (LOOPBACK, 0), (LOOPBACK, 0)]
        grpc_port, http_port, *proxy_ports = _reserve(wanted, stack)
        model = {name: _anchored(options.model_of(name)) for name in options.applications}
        options = dataclasses.replace(options, host=ip, grpc_port=grpc_port, http_port=http_port, model=model)
        if not ipaddress.ip_address(ip).is_loopback:
            logger.warning(
                "%s is not a loopback address, and there are no API keys and no TLS: anyone who can reach"
                " ports %d and %d can use this server, and requests and replies travel unencrypted",
                *(ip, grpc_port, http_port),
            )

        logger.info("Starting %s...", ", ".join(options.applications))
        folder = _make_folder()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        variables = environment.prepare(folder)
        follower = notices.Follower(Path(variables[notices.PATH_VARIABLE]))
        plan = {"options": dataclasses.asdict(options), "folder": str(folder), "proxy_ports": proxy_ports}
        with (folder / _DRIVER_LOG).open("wb") as log:
            driver = subprocess.Popen(
                [sys.executable, "-P", "-m", "foretell.services.driver", json.dumps(plan)],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        stack.callback(_stop, driver)

        server = Server(options, folder, driver, follower)
        while not server._ready:
            time.sleep(_POLL_SECONDS)
            if stop and stop.is_set():
                raise Stopped
            server.poll()
        yield server


def _anchored(options: ModelOptions) -> ModelOptions:
    """Make paths absolute: Ray's processes have another home, and it promises no working directory."""
    paths: dict[str, Any] = {}
    for field in LOADED:
        # Not `Path.expanduser`, which raises for an unknown user: the loader reports what is missing.
        if (name := getattr(options, field)) is not None:
            path = os.path.expanduser(name)  # noqa: PTH111
            paths[field] = str(Path(path).absolute()) if os.path.lexists(path) else path
    return dataclasses.replace(options, **paths)


def _stop(driver: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        driver.communicate(timeout=_STOP_SECONDS)  # Closing its input tells it to end the others.
    processes.kill_session(driver.pid)  # in case it could not
    driver.wait()


def _reserve(addresses: list[tuple[str, int]], stack: contextlib.ExitStack) -> list[int]:
    """Fail now, not after Ray has started, if a port is in use; and pick the ports given as 0."""
    sockets = [stack.enter_context(ports.bind(ip, port)) for ip, port in addresses]
    numbers = [sock.getsockname()[1] for sock in sockets]
    # On Linux a server can bind over these sockets, and until it does they keep the ports from being
    # handed out at random, as to Ray's many processes. Elsewhere they would block it.
    if sys.platform != "linux":
        for sock in sockets:
            sock.close()
    return numbers


def _make_folder() -> Path:
    # Ray puts Unix sockets about 70 characters below it, and their paths are limited to 103.
    too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > 15
    return Path(tempfile.mkdtemp(prefix="foretell-", dir="/tmp" if too_long else None))
