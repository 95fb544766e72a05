"""The process's heap."""

import ctypes
import platform


def return_freed_memory() -> None:
    """Call after loading. glibc otherwise keeps the gaps that packing leaves between the weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
