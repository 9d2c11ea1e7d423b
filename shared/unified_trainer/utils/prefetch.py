"""Prepares batches ahead of the device."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterable[T], ahead: int = 2) -> Generator[T, None, None]:
    """The same items, made on another thread. An error is raised where its item would have come."""
    source = ((item,) for item in items)
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as worker:
        coming = deque(worker.submit(next, source, None) for _ in range(ahead))
        while (boxed := coming.popleft().result()) is not None:
            coming.append(worker.submit(next, source, None))
            yield boxed[0]
