"""`foretell serve` from start to stop. The shared server stays up, so inner ports must not clash."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from foretell import Client, ModelOptions, UnavailableError
from foretell.services import launcher, processes
from foretell.services.config import ServerOptions
from foretell.services.runtime import environment
from tests.services.harness import FORETELL, MODEL, eventually, foretell, need_programs
from tests.speech import SAMPLE, SENTENCES, spoken

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests send POSIX signals")

FREE_PORTS = ("--grpc-port", "0", "--http-port", "0")


class Serve:
    def __init__(self, process):
        self.process = process
        self.lines = []
        eventually(self._find_driver)

    def _find_driver(self):
        assert self.process.poll() is None, self.process.stderr.read()
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "foretell.services.runtime.driver" in child.cmdline():
                    self.driver, self.launcher = child.pid, child.parent()
                    self.folder = Path(child.cmdline()[-1]).parent
                    return True
        return False

    def address(self):
        for line in self.process.stderr:
            self.lines.append(line)
            if match := re.match(r"Ready: gRPC on (\S+),", line):
                return match[1]
        pytest.fail("".join(self.lines))

    def stop(self, number):
        """Return the exit status, having checked that nothing is left."""
        tree = self.launcher.children(recursive=True)
        self.launcher.send_signal(number)
        self.lines += self.process.communicate(timeout=60)[1].splitlines()

        def gone():
            # A killed launcher cannot reap its driver, which `members` finds if it is more than a zombie.
            left = [process for process in tree if process.pid != self.driver and process.is_running()]
            return not (left or processes.members(self.driver) or self.folder.exists())

        if number == signal.SIGKILL:
            eventually(gone)
        assert gone()
        return self.process.returncode


@contextlib.contextmanager
def serving(*arguments, prefix=(), **variables):
    command = [*prefix, *FORETELL, "serve", "--model", MODEL.model, *FREE_PORTS, *arguments]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env={**os.environ, **variables}
    ) as process:
        serve = None
        try:
            yield (serve := Serve(process))
        finally:
            if serve:
                with contextlib.suppress(psutil.NoSuchProcess):
                    serve.launcher.terminate()
            process.terminate()


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_default_server_is_on_loopback_only_and_stops_at_ctrl_c(server):
    with serving() as serve:
        with Client(serve.address()) as client:
            assert spoken(client.transcribe(SAMPLE).text) == spoken(*SENTENCES)
        tree = [serve.launcher, *serve.launcher.children(recursive=True)]
        listeners = [
            (" ".join(process.cmdline()), connection.laddr.ip)
            for process in tree
            for connection in process.net_connections("inet")
            if connection.status == psutil.CONN_LISTEN or connection.type == socket.SOCK_DGRAM
        ]
        assert [listener for listener in listeners if not is_loopback(listener[1])] == []
        # A replica has its own port, and one that Serve would bind to every interface.
        assert sum("ServeReplica:asr" in owner for owner, _ in listeners) >= 2
        if sys.platform == "linux":
            with_torch = [p for p in tree if any("libtorch" in area.path for area in p.memory_maps())]
            assert ["ServeReplica:asr" in process.cmdline()[0] for process in with_torch] == [True]
        assert serve.stop(signal.SIGINT) == 130
    assert [line.split()[0] for line in serve.lines if not line.startswith("warning")] == [
        "Starting",
        "asr:",
        "Ready:",
    ]
    assert "back end" in "".join(serve.lines)


@pytest.mark.skipif(sys.platform != "linux", reason="this test needs a network namespace")
def test_a_server_tries_to_contact_nothing_and_stops_at_sigterm(server, tmp_path):
    need_programs("unshare", "ip", "strace")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    # The namespace has only loopback, so even a faulty start reaches nothing. The model is cached by now,
    # which must be enough: the hub is not switched off.
    trace = tmp_path / "trace"
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    prefix += [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=bind,connect,sendto,sendmmsg",
        "-o",
        trace,
    ]
    with serving(prefix=prefix, HF_HUB_OFFLINE="0") as serve:
        serve.address()
        assert serve.stop(signal.SIGTERM) == 0
    calls = trace.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert [address for address in addresses if not is_loopback(address)] == []
    assert "htons(53)" not in calls


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 0), ("SIGKILL", -9)])
def test_a_signal_during_start_up_leaves_nothing(name, status):
    with serving() as serve:
        # Only SIGKILL waits for Ray's workers: the others take the same path early or late.
        eventually(lambda: len(processes.members(serve.driver)) >= (7 if name == "SIGKILL" else 2))
        assert serve.stop(getattr(signal, name)) == status
    assert "Traceback" not in "".join(serve.lines)


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_port_in_use_is_one_line(server, flag):
    address = server.grpc_address if flag == "--grpc-port" else server.http_address
    result = foretell("serve", *FREE_PORTS, flag, address.split(":")[1])
    assert (result.returncode, result.stderr) == (
        1,
        f"error: cannot listen on {address}: the port is in use\n",
    )


def test_a_missing_model_is_one_line(tmp_path):
    (tmp_path / "empty").mkdir()
    result = foretell("serve", *FREE_PORTS, "--model", "empty", cwd=tmp_path)
    assert result.returncode == 1
    _, error = result.stderr.splitlines()
    assert error.startswith("error: ")
    assert f"config.json of {tmp_path / 'empty'}" in error  # The replica found the relative folder.


def test_every_model_option_is_handed_on_with_its_path_anchored(monkeypatch, tmp_path):
    def start(command, **_):
        plans.append(json.loads(command[-1].read_text()))
        raise UnavailableError("far enough")

    plans = []
    monkeypatch.setattr(launcher.subprocess, "Popen", start)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    drafter, head, lm = paths = [tmp_path / name for name in ("drafter", "head", "lm")]
    for path in paths:
        path.touch()
    model = ModelOptions(model="a/hub-name", drafter="drafter", head="~/head", language_model="./lm")
    options = ServerOptions(grpc_port=0, http_port=0, model=model)
    with pytest.raises(UnavailableError, match="far enough"), launcher.launch(options):
        pass
    assert ModelOptions(**plans[0]["options"]["model"]["asr"]) == ModelOptions(
        model="a/hub-name", drafter=str(drafter), head=str(head), language_model=str(lm)
    )


def test_a_machine_without_bash_is_told_so_at_once(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    options = ServerOptions(grpc_port=0, http_port=0)
    with pytest.raises(UnavailableError, match="bash, which is not on PATH"), launcher.launch(options):
        pass


def test_onnx_runtime_is_told_not_to_report():
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = "import os, foretell; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)


def test_ray_gets_a_private_home_and_caches_stay_put(monkeypatch, tmp_path):
    for name in ("XDG_CACHE_HOME", "HF_HOME", "TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    variables = environment.prepare(tmp_path)
    assert (Path(variables["HOME"]) / "ray_bootstrap_config.yaml").read_text().strip() == "{}"
    assert variables["XDG_CACHE_HOME"] == "/home/user/.cache"
    assert variables["HF_HOME"] == "/home/user/.cache/huggingface"
    assert variables["TRITON_CACHE_DIR"] == "/home/user/.triton/cache"
    assert variables["RAY_USAGE_STATS_ENABLED"] == "0"
    assert "RAY_AUTH_MODE" not in variables
