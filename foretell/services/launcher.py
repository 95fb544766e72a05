"""The one way to start Ray, for the product, the tests and the benchmarks.

Ray runs under a child process, the driver, in a session of its own. The caller's environment and
signal handlers stay as they were, and whichever of the two dies first, the other clears up.
"""

import contextlib
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from foretell.api import errors
from foretell.api.errors import UnavailableError
from foretell.api.options import ModelOptions
from foretell.services import access, ports, processes
from foretell.services.config import LOOPBACK, Cluster, Node, ServerOptions, join_address
from foretell.services.runtime import environment, notices
from foretell.services.runtime.plan import Plan

logger = logging.getLogger(__name__)

_DRIVER_LOG = "driver.log"
_POLL_SECONDS = 0.2
_STOP_SECONDS = 5.0
_DRAIN_MARGIN_SECONDS = 20.0
_NODE_DRAIN_SECONDS = 3600.0  # a node does not know its replicas' limits, which end it sooner


class Stopped(Exception):
    """The server was told to stop before it was ready."""


class Running:
    """What the launcher has started."""

    def __init__(self, plan: Plan, driver: "subprocess.Popen[bytes]", follower: notices.Follower) -> None:
        self.pid = driver.pid
        """The driver's, which leads the session that holds all of Ray's processes."""
        self.folder = Path(plan.folder)
        """Private to this user, with Ray's home, logs and sockets. It is removed when the server stops."""
        self._plan, self._driver, self._follower = plan, driver, follower
        self._stage: notices.Stage | None = None

    def wait(self, stop: threading.Event) -> None:
        """Pass the server's log records on to `logging` until `stop` is set. Raises if the server dies."""
        while not stop.is_set():
            self.poll()
            time.sleep(_POLL_SECONDS)  # Not `stop.wait`, whose lock a signal handler could deadlock on.

    def drain(self, stop: threading.Event | None = None) -> None:
        """Refuse new calls, and wait until the open ones have their finals, or `stop` is set."""
        assert self._driver.stdin is not None
        options = self._plan.options
        seconds = (
            _NODE_DRAIN_SECONDS if options is None else options.limits.drain_seconds + _DRAIN_MARGIN_SECONDS
        )
        deadline = time.monotonic() + seconds
        with contextlib.suppress(BrokenPipeError):  # `poll` says why
            os.write(self._driver.stdin.fileno(), b"d")
        while self._stage != "drained" and time.monotonic() < deadline and not (stop and stop.is_set()):
            time.sleep(_POLL_SECONDS / 4)
            self.poll()

    def poll(self) -> None:
        """One round of `wait`."""
        stopped = self._driver.poll() is not None
        for notice in self._follower.read():
            if notice.stage:
                self._stage = notice.stage
            elif notice.error and not self._stage:
                raise getattr(errors, notice.error, errors.ForetellError)(notice.message)
            else:
                logging.getLogger(notice.logger).log(notice.level, "%s", notice.message)
        if stopped:
            lines = (self.folder / _DRIVER_LOG).read_text(errors="replace").strip().splitlines()
            raise UnavailableError(f"Ray stopped: {lines[-1] if lines else 'its driver was killed'}")


class Server(Running):
    """A running server, as `launch` gives it."""

    def __init__(self, plan: Plan, driver: "subprocess.Popen[bytes]", follower: notices.Follower) -> None:
        super().__init__(plan, driver, follower)
        assert plan.options is not None
        self.grpc_address = join_address(plan.options.host, plan.options.grpc_port)
        self.http_address = join_address(plan.options.host, plan.options.http_port)


_Running = TypeVar("_Running", bound=Running)


@contextlib.contextmanager
def launch(
    options: ServerOptions, stop: threading.Event | None = None, cluster: Cluster | None = None
) -> Iterator[Server]:
    """Start a server, give it once every model is warm, and leave nothing of it behind.

    With a `cluster`, whose head is on this machine, it goes on those nodes.
    """
    with contextlib.ExitStack() as stack:
        access.check(options)
        ip = ports.resolve(options.host)
        grpc_port, http_port = _reserve([(ip, options.grpc_port), (ip, options.http_port)], stack)
        model = {name: _anchored(options.model_of(name)) for name in options.applications}
        anchored: dict[str, Any] = {
            key: str(Path(path).absolute()) for key, path in options.access.paths().items()
        }
        options = replace(options, host=ip, grpc_port=grpc_port, http_port=http_port, model=model)
        options = replace(options, access=replace(options.access, **anchored))
        if cluster is not None:
            ports.bind(cluster.head_ip, 0).close()
            _check_head(cluster)
        logger.info("Starting %s...", ", ".join(options.applications))
        here = LOOPBACK if cluster is None else cluster.head_ip
        plan = Plan(ip=here, options=options, cluster=cluster)
        yield _start(Server, plan, stop, stack)


@contextlib.contextmanager
def launch_node(cluster: Cluster, node: Node, stop: threading.Event | None = None) -> Iterator[Running]:
    """Make this machine a cluster's head or one of its workers. Ray's own ports then need the token."""
    with contextlib.ExitStack() as stack:
        if node.worker_ip is None:
            wanted = [
                (cluster.head_ip, cluster.head_port),
                (LOOPBACK, node.dashboard_port or 0),
            ]
        else:
            wanted = [(node.worker_ip, 0)]
            _check_head(cluster)
        for address in wanted:
            ports.bind(*address).close()
        yield _start(
            Running, Plan(ip=node.worker_ip or cluster.head_ip, cluster=cluster, node=node), stop, stack
        )


def _check_head(cluster: Cluster) -> None:
    """Ray would try for minutes."""
    try:
        socket.create_connection((cluster.head_ip, cluster.head_port), _STOP_SECONDS).close()
    except OSError as error:
        raise UnavailableError(
            f"there is no head node at {cluster.head}: {error.strerror or 'no answer'}"
        ) from None


def _start(
    kind: type[_Running], plan: Plan, stop: threading.Event | None, stack: contextlib.ExitStack
) -> _Running:
    if shutil.which("bash") is None:  # Ray would retry for five minutes, and then not name the cause.
        raise UnavailableError("Ray starts its workers with bash, which is not on PATH; install it")
    token = None if plan.cluster is None else access.read_token(Path(plan.cluster.token_file))
    folder = _make_folder()
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    variables, plan = environment.prepare(folder, token), replace(plan, folder=str(folder))
    (folder / "plan.json").write_text(plan.dump())
    with (folder / _DRIVER_LOG).open("wb") as log:
        driver = subprocess.Popen(
            [sys.executable, "-P", "-m", "foretell.services.runtime.driver", folder / "plan.json"],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    stack.callback(_stop, driver)
    running = kind(plan, driver, notices.Follower(Path(variables[notices.PATH_VARIABLE])))
    while running._stage is None:
        time.sleep(_POLL_SECONDS)
        if stop and stop.is_set():
            raise Stopped
        running.poll()
    return running


def _anchored(options: ModelOptions) -> ModelOptions:
    """Make paths absolute: Ray's processes have another home, and it promises no working directory."""
    # Not `Path.expanduser`, which raises for an unknown user: the loader reports what is missing.
    expanded = options.map_paths(os.path.expanduser)
    return expanded.map_paths(lambda path: str(Path(path).absolute()) if os.path.lexists(path) else path)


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
    """A new folder that only this user can enter. `mkdtemp` never reuses one, and sets mode 0700."""
    # Ray puts Unix sockets about 74 characters below it, and their paths are limited to 103.
    too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > 11
    return Path(tempfile.mkdtemp(prefix="foretell-", dir="/tmp" if too_long else None))
