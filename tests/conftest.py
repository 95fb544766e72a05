import os
import signal
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings. CI must have it; elsewhere its tests skip."""
    folder = os.environ.get("FORETELL_DATA")
    if folder and Path(folder, "speech-eval").is_dir():
        return Path(folder).resolve()
    if folder or os.environ.get("CI"):
        pytest.fail(f"FORETELL_DATA={folder!r} does not name the folder of test recordings")
    pytest.skip("set FORETELL_DATA to the folder of test recordings")


@pytest.fixture(scope="session", autouse=True)
def steady_costs():
    """Drafts are sized by the clock. In this process they get fixed costs, so that passes can be counted."""
    if find_spec("torch") is None:  # the client's tests also run in an install of the client alone
        yield
        return
    from foretell.decoding import budget, loop

    steady = loop.PassCost((1, 4, 8, 16, 32), (0.010, 0.0105, 0.012, 0.014, 0.022))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "PassCost", SimpleNamespace(measure=lambda run: run(2) or steady))
        patch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: 0.0))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and the commands that the tests start would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
