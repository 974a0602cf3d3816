"""This module keeps a process's memory close to what it holds."""

import ctypes


def trim() -> None:
    """Return freed memory to the system, because glibc would keep it and its holes would add up over the blocks."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
