"""Tunes glibc's allocator. Only the command line does this: a library must leave its process alone."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Reuse the large buffers that each step frees, instead of faulting their pages in again.

    The user's own `MALLOC_*` or `GLIBC_TUNABLES` settings win.
    """
    if platform.libc_ver()[0] != "glibc" or any(
        name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ
    ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas map anything above 64 MiB, whatever the settings.
