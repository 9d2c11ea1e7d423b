"""Processes that tokenize ahead. They only get work handed to them, so their number changes no result."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from unified_trainer.utils.prefetch import read_ahead

Job = TypeVar("Job")
Result = TypeVar("Result")

_function: Callable[[Any], Any]


def parallel_map(function: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Iterator[Result]:
    """Yield the result for each job, in order. `function` is sent to each process once."""
    if not workers:
        yield from map(function, jobs)
        return
    pool = ProcessPoolExecutor(workers, initializer=_init_worker, initargs=(function,))
    try:
        for future in read_ahead((pool.submit(_work, job) for job in jobs), workers):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(job: Any) -> Any:
    return _function(job)
