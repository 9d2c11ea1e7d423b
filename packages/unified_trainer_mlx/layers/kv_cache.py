"""The keys and values of a decoder's rows, in arrays that are allocated ahead and written in place.

Position p lies in slot p. A layer with a window has no more slots than that, and position p lies in slot
p % window.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext

PLACEMENT = "placement"
"""The key of the `Placement` in a decoder's batch."""


class Placement(NamedTuple):
    """The consecutive rows that a call advances, and the number of tokens that each has seen."""

    rows: slice
    starts: NDArray[Any]


class Slots(NamedTuple):
    """Where one call writes and reads. All layers with the same window share it."""

    read: tuple[slice, slice, slice]
    """The rows, heads and slots among which is all that the queries see."""
    written: tuple[Any, slice, Any]
    """The rows, heads and slots of the new tokens, as slices or as arrays [rows, 1] and [rows, tokens]."""
    is_seen: mx.array | str | None
    overwrites: bool
    """True if the call takes slots that its own queries need. They then see the old slots, and the new."""


def plan_slots(context: BatchContext, window: int | None) -> Slots:
    (rows, starts), count, heads = context.batch[PLACEMENT], context.length, slice(None)
    positions = starts[:, None] + np.arange(count)
    end, are_level = int(positions.max()) + 1, starts.min() == starts.max()
    size = min(end, window or end)
    slots = positions[:, -size:] % size
    first, last = int(slots[0, 0]), int(slots[0, -1])
    written: tuple[Any, slice, Any] = rows, heads, slice(first, last + 1)
    if not are_level or last < first:
        written = mx.arange(rows.start, rows.stop)[:, None], heads, mx.array(slots)
    if count > 1 and end > size:
        old = np.arange(min(size, starts.max()))
        held = starts[:, None] - 1 - (starts[:, None] - 1 - old) % size  # It is negative in an empty slot.
        at_key = mx.array(np.concatenate([held, positions], 1))[:, None, None]
        at_query = mx.array(positions)[:, None, :, None]
        is_seen = (at_key >= 0) & (at_key <= at_query) & (at_key > at_query - size)
        return Slots((rows, heads, slice(len(old))), written, is_seen, overwrites=True)
    read = rows, heads, slice(size)
    if count == 1 and starts.min() + 1 >= size:
        return Slots(read, written, None, overwrites=False)
    mask = "causal" if are_level else mx.arange(size) <= mx.array(positions)[:, None, :, None]
    return Slots(read, written, mask, overwrites=False)


@dataclass
class KVCache:
    """One layer's keys and values, each as [rows, heads, slots, head size].

    MLX writes into an array only while nothing else holds it or a slice of it, and else copies it.
    """

    window: int | None
    arrays: list[mx.array]

    @classmethod
    def empty(cls, spec: specs.Attention, dtype: mx.Dtype) -> "KVCache":
        return cls(spec.window, [mx.zeros((0, spec.kv_heads, 0, spec.head_size), dtype) for _ in "kv"])

    def grow(self, rows: int, capacity: int) -> None:
        for index, old in enumerate(self.arrays):
            missing = min(capacity, self.window or capacity) - old.shape[2]
            if missing:
                self.arrays[index] = mx.pad(old, [(0, rows - len(old)), (0, 0), (0, missing), (0, 0)])

    def save(self, row: int, length: int) -> list[mx.array]:
        return [mx.contiguous(array[row, :, :length]) for array in self.arrays]

    def load(self, row: int, saved: list[mx.array] | None) -> None:
        """Put back what was saved. Slots beyond it keep their values, which no query sees."""
        for array, part in zip(self.arrays, saved or (), strict=False):
            array[row, :, : part.shape[1]] = part

    def extend(self, slots: Slots, *keys_and_values: mx.array) -> list[mx.array]:
        """Store the new tokens, and return the keys and values that `slots.is_seen` is about."""
        seen = []
        for array, new in zip(self.arrays, keys_and_values, strict=True):
            kept = new[:, :, -self.window :] if self.window else new
            if slots.overwrites:
                seen.append(mx.concatenate([array[slots.read], new], 2))
            array[slots.written] = kept if isinstance(slots.written[0], slice) else kept.swapaxes(1, 2)
            if not slots.overwrites:
                seen.append(array[slots.read])
        return seen
