import os
import signal
from pathlib import Path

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
def interruptible():
    """A shell's background job ignores Ctrl-C, and the commands that the tests start would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
