"""`attend`, the one function that computes attention. Every machine-specific path lies behind it."""

from typing import Literal

import mlx.core as mx

from unified_trainer_mlx import device
from unified_trainer_mlx.layers.blockwise import attend_at_once, attend_in_blocks
from unified_trainer_mlx.layers.kv_cache import Slots
from unified_trainer_mlx.layers.mask import Mask

DENSE_TOKENS = 512
"""Up to this many queries, the scores are kept for the backward pass, which saves computing them again."""


def choose_path(length: int) -> Literal["blocks", "dense"]:
    """Choose how to attend for a number of queries. It is the same on every device."""
    return "dense" if length <= DENSE_TOKENS else "blocks"


def attend(
    q: mx.array, k: mx.array, v: mx.array, mask: Mask | Slots, sinks: mx.array | None = None
) -> mx.array:
    """Attend, from [rows, heads, tokens, head size] to [rows, tokens, width]."""
    if isinstance(mask, Slots):
        return _attend_to_cache(q, k, v, mask, sinks).swapaxes(1, 2).flatten(2)
    path = attend_in_blocks if choose_path(q.shape[2]) == "blocks" else _attend_densely
    return path(q, k, v, mask, sinks).swapaxes(1, 2).flatten(2)


def _attend_to_cache(q: mx.array, k: mx.array, v: mx.array, slots: Slots, sinks: mx.array | None) -> mx.array:
    if device.on_cpu() and q.shape[2] == 1 and sinks is None:
        # A CPU reads the keys again for each head. As the tokens of one head, a group reads them once.
        grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
        return attend_at_once(grouped, k, v, is_seen=slots.is_seen).reshape(q.shape)
    return attend_at_once(q, k, v, sinks, is_seen=slots.is_seen)


def _attend_densely(q: mx.array, k: mx.array, v: mx.array, mask: Mask, sinks: mx.array | None) -> mx.array:
    length = q.shape[2]
    # On a CPU, MLX computes every score. Queries in blocks leave out most of those that lie ahead.
    size = max(64, -(-length // 4)) if mx.default_device() == mx.cpu else length
    outputs = []
    for start in range(0, length, size):
        end = start + size
        is_seen = "causal" if mask.is_plain else mask.block(slice(start, end), slice(end))
        outputs.append(
            attend_at_once(
                q[:, :, start : start + size], k[:, :, :end], v[:, :, :end], sinks, is_seen=is_seen
            )
        )
    return mx.concatenate(outputs, 2)
