"""Ctrl-C and the interpreter's exit, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests need POSIX signals")

START = """
import signal
from foretell.api import interrupt
signal.signal(signal.SIGINT, signal.default_int_handler)
ctrl_c = lambda: signal.raise_signal(signal.SIGINT)
say = lambda text: print(text, flush=True)
"""


def run(script):
    command = [sys.executable, "-c", START + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stderr == ""
    return result.returncode, result.stdout.split()


def test_outputs_are_finished_from_the_inside_out_whatever_catches_exceptions():
    assert run("""
        interrupt.install()
        with interrupt.finishing(lambda: say("earlier")):
            pass
        with interrupt.finishing(lambda: say("outer")), interrupt.finishing(lambda: 1 / 0):
            with interrupt.finishing(lambda: (ctrl_c(), say("inner"))):
                try:
                    ctrl_c()
                except BaseException:
                    say("swallowed")
    """) == (130, ["inner", "outer"])


def test_a_write_is_never_cut():
    assert run("""
        interrupt.install()
        with interrupt.finishing(lambda: say("finished")):
            with interrupt.deferred():
                ctrl_c()
                say("written")
            say("more")
    """) == (130, ["written", "finished"])


def test_a_later_ctrl_c_does_not_wait_for_a_blocked_write():
    assert run("""
        interrupt.install()
        interrupt.release()
        interrupt._FORCE_SECONDS = -1
        with interrupt.deferred():
            ctrl_c()
            say("blocked")
            ctrl_c()
            say("written")
    """) == (130, ["blocked"])


def test_an_ignored_ctrl_c_stays_ignored():
    assert run("""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        interrupt.install()
        interrupt.release()
        ctrl_c()
    """) == (0, [])


def test_a_python_program_keeps_its_keyboard_interrupt_and_exits_while_a_model_works():
    pytest.importorskip("torch")  # these tests also run on a client-only install
    assert run("""
        import threading, torch
        from foretell.decoding.engine import Engine

        def job():
            matrix = torch.eye(256)
            try:
                while True:
                    matrix = matrix @ matrix
                    working.set()
                    yield None
            finally:
                say("stopped")

        working = threading.Event()
        Engine().submit(job())
        working.wait()
        try:
            ctrl_c()
        except KeyboardInterrupt:
            say("caught")
    """) == (0, ["caught", "stopped"])
