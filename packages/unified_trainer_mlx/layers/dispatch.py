"""`attend`, the one function that computes attention. Every machine-specific path lies behind it."""

from dataclasses import dataclass
from typing import Literal

import mlx.core as mx

from unified_trainer_mlx.layers.blockwise import attend_at_once, attend_in_blocks
from unified_trainer_mlx.layers.mask import Mask

DENSE_TOKENS = 512
"""Up to this many queries, the scores are kept for the backward pass, which saves computing them again."""


@dataclass
class KVCache:
    """The keys and values of the tokens so far, as [rows, heads, tokens, head size]."""

    keys: mx.array | None = None
    values: mx.array | None = None

    def extend(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if self.keys is not None and self.values is not None:
            keys, values = mx.concatenate([self.keys, keys], 2), mx.concatenate([self.values, values], 2)
        self.keys, self.values = keys, values
        return keys, values


def choose_path(length: int) -> Literal["blocks", "dense"]:
    """Choose how to attend for a number of queries. It is the same on every device."""
    return "dense" if length <= DENSE_TOKENS else "blocks"


def attend(
    q: mx.array, k: mx.array, v: mx.array, mask: Mask, cache: KVCache | None, sinks: mx.array | None = None
) -> mx.array:
    """Attend, from [rows, heads, tokens, head size] to [rows, tokens, width]."""
    if cache is not None:
        k, v = cache.extend(k, v)
    path = attend_in_blocks if choose_path(q.shape[2]) == "blocks" else _attend_densely
    return path(q, k, v, mask, sinks).swapaxes(1, 2).flatten(2)


def _attend_densely(q: mx.array, k: mx.array, v: mx.array, mask: Mask, sinks: mx.array | None) -> mx.array:
    length, past = q.shape[2], k.shape[2] - q.shape[2]
    # On a CPU, MLX computes every score. Queries in blocks leave out most of those that lie ahead.
    size = max(64, -(-length // 4)) if mx.default_device() == mx.cpu else length
    outputs = []
    for start in range(0, length, size):
        end = past + start + size
        is_seen = "causal" if mask.is_plain else mask.block(slice(past + start, end), slice(end))
        outputs.append(
            attend_at_once(
                q[:, :, start : start + size], k[:, :, :end], v[:, :, :end], sinks, is_seen=is_seen
            )
        )
    return mx.concatenate(outputs, 2)
