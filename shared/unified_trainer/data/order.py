"""The order of the rows in each epoch. This is a stored format: a change needs a new `ORDER_VERSION`.

The permutation is a Feistel network over the row numbers, so any place in it is found directly, in
constant memory, and no library's random stream can change it.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.utils.seeds import derive_seed

ORDER_VERSION = 1
_ROUNDS, _BLOCK = 8, 4096


def shuffled_rows(places: NDArray[np.int64], rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """The rows at the given places of an epoch's permutation of `range(rows)`."""
    keys = [np.uint64(derive_seed(seed, "order", epoch, index)) for index in range(_ROUNDS)]
    half_bits = max(2, ((rows - 1).bit_length() + 1) // 2)
    values = _feistel(places.astype(np.uint64), keys, half_bits)
    # The network permutes a power of four. Following its cycles leads each value back below `rows`.
    while (outside := values >= rows).any():
        values[outside] = _feistel(values[outside], keys, half_bits)
    return values.astype(np.int64)


def rows_at(start: int, end: int, rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """`shuffled_rows` for a range of places.

    It is worked out in blocks, since a call costs far more than a place.
    """
    blocks = range(start // _BLOCK, (end - 1) // _BLOCK + 1)
    found = np.concatenate([_block(block, rows, seed, epoch) for block in blocks])
    return found[start % _BLOCK :][: end - start]


@lru_cache(64)
def _block(block: int, rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return shuffled_rows(np.arange(block * _BLOCK, min((block + 1) * _BLOCK, rows)), rows, seed, epoch)


def _feistel(values: NDArray[np.uint64], keys: list[np.uint64], half_bits: int) -> NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_mix(right + key) & mask)
    return (left << shift) | right


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@dataclass(frozen=True)
class Position:
    """How far the data has been read. It counts rows, so it keeps its meaning at another batch size."""

    epoch: int = 0
    row: int = 0
    state: Any = None
    """For a plain iterable, what it takes to get here again."""

    def steps_until(self, epoch: int, rows: int, batch_size: int) -> int:
        """The steps from here to the start of an epoch. No batch spans two epochs."""
        if epoch <= self.epoch:
            return 0
        rest_of_this, each_other = -((self.row - rows) // batch_size), -(-rows // batch_size)
        return rest_of_this + (epoch - self.epoch - 1) * each_other

    def after(self, steps: int, rows: int, batch_size: int) -> "Position":
        """Where the data stands so many steps later, without walking through them."""
        rest_of_this = self.steps_until(self.epoch + 1, rows, batch_size)
        if steps < rest_of_this:
            return Position(self.epoch, self.row + steps * batch_size)
        epochs, steps = divmod(steps - rest_of_this, -(-rows // batch_size))
        return Position(self.epoch + 1 + epochs, steps * batch_size)
