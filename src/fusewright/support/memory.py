"""Gives the system back memory that the process has freed."""

from __future__ import annotations

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc would keep tens of megabytes for later. It still keeps what other threads have freed last."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
