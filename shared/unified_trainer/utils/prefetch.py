"""Prepares batches ahead of the device."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterable[T], ahead: int = 2) -> Generator[T, None, None]:
    """Yield the items, which another thread makes ahead. An error is raised where its item would come."""
    source = ((item,) for item in items)
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as worker:
        futures = deque(worker.submit(next, source, None) for _ in range(ahead))
        while (boxed := futures.popleft().result()) is not None:
            futures.append(worker.submit(next, source, None))
            yield boxed[0]


def read_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Do what `prefetch` does, but on this thread, which suits work that a device does in the background."""
    waiting: deque[T] = deque()
    try:
        for item in items:
            waiting.append(item)
            if len(waiting) > count:
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    yield from waiting
