"""Keeps MLX's arrays in a Mac's memory, and its cache of freed buffers from growing."""

from typing import Any

import mlx.core as mx

from unified_trainer.utils.trees import leaves
from unified_trainer_mlx import device

_SMALL_CACHE = 8 << 20
"""A cache of up to twice so many bytes is not worth freeing."""


def wire_memory() -> None:
    """Let Metal keep as much resident as it recommends. By default, macOS may page any array out."""
    info = device.device_info()
    if info.kind == "metal" and info.memory:
        mx.set_wired_limit(info.memory)


class CacheKeeper:
    """Clears MLX's buffer cache when the batch's shape changes, or each shape would keep its own buffers."""

    _shapes: list[Any] | None = None

    def see(self, batch: Any) -> None:
        is_flat = type(batch) is tuple and all(type(part) is mx.array for part in batch)
        shapes = [getattr(leaf, "shape", None) for leaf in (batch if is_flat else leaves(batch))]
        if shapes != self._shapes:
            mx.clear_cache()
        self._shapes = shapes


class CacheLimiter:
    """Clears MLX's buffer cache once it holds twice as much as any one call has added to it.

    Calls of many shapes would each leave their own buffers. Clearing for every new shape, as in training,
    would allocate anew for each token.
    """

    def __init__(self) -> None:
        self._size, self._most_added = mx.get_cache_memory(), _SMALL_CACHE

    def check(self) -> None:
        size = mx.get_cache_memory()
        self._most_added = max(self._most_added, size - self._size)
        if size > 2 * self._most_added:
            mx.clear_cache()
            size = 0
        self._size = size
