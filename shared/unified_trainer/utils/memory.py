"""How much memory the host has, and whether an error says that some memory has run out."""

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unified_trainer.utils.allocator import status_bytes

_EXHAUSTED = re.compile(
    r"out of memory|RESOURCE_EXHAUSTED|bad_alloc|_ALLOC_FAILED|Insufficient Memory"
    r"|(can't|cannot|unable to|attempting to) allocate",
    re.IGNORECASE,
)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Limit(NamedTuple):
    """A limit on the host's memory, and how much of it this process has used already."""

    size: float
    used: int = 0


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error says so, in the wording of any framework."""
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))


def in_units(size: float) -> str:
    if size < 2**30:
        return f"{math.ceil(size / 2**20):,} MiB"
    return f"{size / 2**30:,.{2 if size < 10 * 2**30 else 1}f} GiB"


def machine_limit() -> Limit:
    """Return the memory that the processes of this machine, or of its container, have between them."""
    if sys.platform == "win32":
        return Limit(math.inf)
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # No limit is written as "max".
            sizes.append(int(Path(file).read_text()))
    return Limit(min(sizes), status_bytes("RssAnon"))


def process_limits() -> list[Limit]:
    """Return the limits that `ulimit` has set, which each process has for itself."""
    if sys.platform == "win32":
        return []
    import resource

    kinds = {"VmData": resource.RLIMIT_DATA, "VmSize": resource.RLIMIT_AS}
    limits = (Limit(resource.getrlimit(kind)[0], status_bytes(name)) for name, kind in kinds.items())
    return [limit for limit in limits if 0 < limit.size < 2**62]
