"""`attend`, the one function that computes attention. Every machine-specific path lies behind it."""

from dataclasses import dataclass

import mlx.core as mx

from unified_trainer.engine.targets import SHARED
from unified_trainer.models.forward import BatchContext

Mask = mx.array | str
"""An array of what each token may see, or "causal"."""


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


def build_mask(context: BatchContext, window: int | None) -> Mask:
    seen, segments = context.past + context.length, context.segment_ids
    window = min(window or seen, seen)
    if window == seen and segments is None:
        return "causal"
    behind = mx.arange(context.past, seen)[:, None] - mx.arange(seen)
    mask = (behind >= 0) & (behind < window)
    if segments is None:
        return mask
    of_query, of_key = segments[:, None, :, None], segments[:, None, None, :]
    return mask & (mx.equal(of_query, of_key) | mx.equal(of_key, SHARED))


def attend(q: mx.array, k: mx.array, v: mx.array, mask: Mask, cache: KVCache | None) -> mx.array:
    """Attend, from [rows, heads, tokens, head size] to [rows, tokens, width]."""
    if cache is not None:
        k, v = cache.extend(k, v)
    length, past = q.shape[2], k.shape[2] - q.shape[2]
    # On a CPU, MLX computes every score. Queries in blocks leave out most of those that lie ahead.
    size = max(64, -(-length // 4)) if mx.default_device() == mx.cpu else length
    outputs = []
    for start in range(0, length, size):
        queries, keys = slice(start, start + size), slice(past + start + size)
        allowed = mask if isinstance(mask, str) else mask[..., queries, keys]
        inputs = q[:, :, queries], k[:, :, keys], v[:, :, keys]
        outputs.append(mx.fast.scaled_dot_product_attention(*inputs, scale=q.shape[-1] ** -0.5, mask=allowed))
    return mx.concatenate(outputs, 2).swapaxes(1, 2).flatten(2)
