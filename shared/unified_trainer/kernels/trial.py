"""Tries a kernel on the machine itself before it is trusted."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from unified_trainer.kernels.build import Unavailable

FAILED = "failed its trial"


def why_not_trusted(kernel: str, find_fault: Callable[[], str | None]) -> str | None:
    """Return why a kernel cannot be used, or None. `find_fault` builds it, and checks its results."""
    try:
        # A new thread has none of the caller's hooks, modes and transforms.
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(find_fault).result()
    except Unavailable as reason:
        return str(reason)
    except Exception as failure:  # A compiler or a driver can raise anything.
        fault = f"{type(failure).__name__}: {str(failure).strip()[:300]}"
    return fault and f"{kernel} {FAILED}: {fault}"
