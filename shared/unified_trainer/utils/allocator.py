"""Tunes the allocator and the collector. Only the command line does: a library leaves its process alone."""

import atexit
import ctypes
import gc
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -3, -4, -8  # malloc.h
_SECONDS_TO_ALLOCATE = 0.02
"""By this time, a step has taken its buffer, and has touched little of it."""
_is_tuned = False


def tune_malloc() -> None:
    """Make glibc reuse the large buffers that each step frees, instead of faulting their pages in again.

    The user's own `MALLOC_*` or `GLIBC_TUNABLES` settings win.
    """
    global _is_tuned
    is_tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_tuned_by_user:
        return
    _is_tuned = True
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas map anything above 64 MiB, whatever the settings.
    mallopt(_M_MXFAST, 0)  # The scraps that aligning leaves would keep free buffers from joining.


def mmap_large_blocks() -> None:
    """Keep large blocks off the heap, where each layer that a sharded run gathers would leave a hole."""
    if _is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 65536)
        mallopt(_M_MMAP_THRESHOLD, 2**21)


@contextmanager
def releasing_holes() -> Iterator[None]:
    """Give the heap's holes back to the system soon after a step starts that takes one large buffer.

    glibc often cannot put an aligned buffer into the hole that its like has left, and would keep both. A hole
    that the step has taken stays as it is, and a step that is over at once releases nothing.
    """
    if not _is_tuned:
        yield
        return
    timer = threading.Timer(_SECONDS_TO_ALLOCATE, ctypes.CDLL(None).malloc_trim, [0])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def tune_gc() -> None:
    """Keep the collector from walking a framework's objects over and over, which is a third of startup."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
