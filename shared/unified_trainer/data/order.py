"""The order of the rows in each epoch. This is a stored format: a change needs a new `ORDER_VERSION`.

The permutation is a Feistel network over the row numbers, so any position in it is found directly, in
constant memory, and no library's random stream can change it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from unified_trainer.utils.seeds import derive_seed

ORDER_VERSION = 1
_ROUNDS = 8
_BLOCK = 4096

T = TypeVar("T")


def shuffled_rows(positions: NDArray[np.int64], rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return the rows at the given positions of an epoch's permutation of `range(rows)`."""
    keys = [np.uint64(derive_seed(seed, "order", epoch, index)) for index in range(_ROUNDS)]
    half_bits = max(2, ((rows - 1).bit_length() + 1) // 2)
    values = _feistel(positions.astype(np.uint64), keys, half_bits)
    # The network permutes a power of four. Following its cycles brings each value back below `rows`.
    while (outside := values >= rows).any():
        values[outside] = _feistel(values[outside], keys, half_bits)
    return values.astype(np.int64)


def rows_at(start: int, end: int, rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return `shuffled_rows` for a range of positions, from cached blocks, since each call is costly."""
    blocks = range(start // _BLOCK, (end - 1) // _BLOCK + 1)
    found = np.concatenate([_block(block, rows, seed, epoch) for block in blocks])
    return found[start % _BLOCK :][: end - start]


def epoch_chunks(rows: int, seed: int | None, epoch: int, start: int = 0) -> Iterator[list[int]]:
    """Yield an epoch's rows from the position `start` on, 256 at a time. Without a seed they are in order."""
    for first in range(start, rows, 256):
        end = min(first + 256, rows)
        yield list(range(first, end)) if seed is None else rows_at(first, end, rows, seed, epoch).tolist()


def shuffle_stream(items: Iterable[T], buffer_size: int, seed: int, epoch: int) -> Iterator[T]:
    """Yield items through a shuffle buffer. Reading an epoch again from its start restores the buffer."""
    buffer: list[T] = []
    for index, item in enumerate(items):
        if len(buffer) < buffer_size:
            buffer.append(item)
        else:
            slot = derive_seed(seed, "stream", epoch, index) % buffer_size
            yield buffer[slot]
            buffer[slot] = item
    yield from (buffer[slot] for slot in shuffled_rows(np.arange(len(buffer)), len(buffer), seed, epoch))


@lru_cache(64)
def _block(block: int, rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return shuffled_rows(np.arange(block * _BLOCK, min((block + 1) * _BLOCK, rows)), rows, seed, epoch)


def _feistel(values: NDArray[np.uint64], keys: list[np.uint64], half_bits: int) -> NDArray[np.uint64]:
    shift = np.uint64(half_bits)
    mask = np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_mix(right + key) & mask)
    return (left << shift) | right


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the output function of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@dataclass(frozen=True)
class Position:
    """A position in the data. It counts rows, so it keeps its meaning at another batch size."""

    epoch: int = 0
    row: int = 0
    state: Any = None
    """Any further state that a stream or a plain iterable needs to resume here."""

    def steps_until(self, epochs: float, rows: int, batch_size: int) -> int:
        """Return the steps from here until so many epochs are done, or a negative number if that is past.

        No batch spans two epochs. A fraction is a share of an epoch's steps, rounded up.
        """
        per_epoch = -(-rows // batch_size)
        steps = math.ceil(epochs * per_epoch) - self.epoch * per_epoch  # From this epoch's start
        rows_in_this_epoch = min(steps * batch_size, rows) - self.row
        return -(-rows_in_this_epoch // batch_size) + max(0, steps - per_epoch)

    def after(self, steps: int, rows: int, batch_size: int) -> "Position":
        """Return the position so many steps later, without walking through them."""
        steps_left = self.steps_until(self.epoch + 1, rows, batch_size)
        if steps < steps_left:
            return Position(self.epoch, self.row + steps * batch_size)
        epochs, steps = divmod(steps - steps_left, -(-rows // batch_size))
        return Position(self.epoch + 1 + epochs, steps * batch_size)
