"""Keeps MLX's arrays in a Mac's memory, and its cache of freed buffers from growing."""

from typing import Any

import mlx.core as mx

from unified_trainer.utils.trees import leaves
from unified_trainer_mlx import device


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
