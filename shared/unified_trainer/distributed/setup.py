"""Settings of one process while it works with others: thread scheduling and logging."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from unified_trainer.utils.console import log_level


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Keep the threads that start within this block from pushing others off a core when they wake.

    Gloo's would, and would then spin on a lock that the other holds, which halves the speed of a busy CPU.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # A sandbox may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def log_only_on_main(is_main: bool) -> AbstractContextManager[None]:
    """Silence all but errors on the other ranks, so that each message appears once."""
    return nullcontext() if is_main else log_level("unified_trainer", logging.ERROR)
