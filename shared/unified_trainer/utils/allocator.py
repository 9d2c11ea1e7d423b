"""Tunes the allocator and the collector. Only the command line does: a library leaves its process alone."""

import atexit
import ctypes
import gc
import os
import platform
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -3, -4, -8  # malloc.h
_GROWTH_BYTES = 2**25
"""A step that adds so much to the process has not reused the memory of the one before."""
_POLL_SECONDS = 0.02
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
    """Give the heap's free pages back to the system if the process grows during the block.

    This is for a step that allocates one large, aligned buffer. glibc often cannot fit it into the hole that
    the previous step's buffer has left, and would keep both.
    """
    if not _is_tuned:
        yield
        return
    is_over, limit = threading.Event(), status_bytes("RssAnon") + _GROWTH_BYTES

    def watch() -> None:
        while not is_over.wait(_POLL_SECONDS):
            if status_bytes("RssAnon") > limit:
                ctypes.CDLL(None).malloc_trim(0)
                return

    threading.Thread(target=watch, name="holes", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def status_bytes(name: str) -> int:
    """Return a field of Linux's `/proc/self/status`, such as `RssAnon`, in bytes. Elsewhere it is 0."""
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return 0


def tune_gc() -> None:
    """Keep the collector from walking a framework's objects over and over, which is a third of startup."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # It would print its uncollected objects as leaks.
        gc.freeze()
