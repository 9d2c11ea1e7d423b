"""`attend`, the one function that computes attention. Every machine-specific path lies behind it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.models.forward import BatchContext
from unified_trainer_jax.layers.base import token_indices


@jax.tree_util.register_dataclass
@dataclass
class KVCache:
    """Keys and values as [rows, capacity, heads, head size], so that one program serves every token."""

    capacity: int = field(default=256, metadata={"static": True})
    length: Any = 0
    keys: Any = None
    values: Any = None

    def reserve(self, length: int) -> None:
        """Double the capacity until it holds `length`. A model's whole context may take gigabytes."""
        while self.capacity < length:
            padding = ((0, 0), (0, self.capacity), (0, 0), (0, 0))
            if self.keys is not None:
                self.keys, self.values = jnp.pad(self.keys, padding), jnp.pad(self.values, padding)
            self.capacity *= 2

    def extend(self, keys: Array, values: Array) -> tuple[Array, Array]:
        if self.keys is None:
            self.keys = self.values = jnp.zeros((keys.shape[0], self.capacity, *keys.shape[2:]), keys.dtype)
        self.keys = jax.lax.dynamic_update_slice_in_dim(self.keys, keys, self.length, axis=1)
        self.values = jax.lax.dynamic_update_slice_in_dim(self.values, values, self.length, axis=1)
        self.length = self.length + jnp.int32(keys.shape[1])
        return self.keys, self.values


def build_mask(context: BatchContext, window: int | None, capacity: int | None) -> Array | None:
    """Return what each token may see, or None for the plain causal mask. `capacity` is the cache's."""
    seen, segments = capacity or context.length, context.segment_ids
    window = min(window or seen, seen)
    if capacity is None and segments is None and window == seen:
        return None
    behind = token_indices(context)[:, None] - jnp.arange(seen)
    mask = (behind >= 0) & (behind < window)
    return mask if segments is None else mask & (segments[:, None, :, None] == segments[:, None, None, :])


def attend(q: Array, k: Array, v: Array, mask: Array | None, cache: KVCache | None) -> Array:
    """Attend, from [rows, tokens, heads, head size] to [rows, tokens, width]."""
    if cache is not None:
        k, v = cache.extend(k, v)
    if q.dtype == jnp.float16 and jax.default_backend() == "cpu":  # XLA lacks this product of fp16 there.
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    kernel = _causal_kernel(q) if mask is None else "xla"
    mixed = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=mask is None, implementation=kernel)
    return mixed.reshape(*q.shape[:2], -1)


def _causal_kernel(q: Array) -> Literal["cudnn", "xla"]:
    """Choose cuDNN if it applies: half precision, Ampere or later, and heads of up to 128 in steps of 8."""
    device = jax.devices()[0]
    if "cuda" not in device.client.platform_version.lower() or q.dtype == jnp.float32:
        return "xla"
    fits = q.shape[-1] % 8 == 0 and q.shape[-1] <= 128 and q.shape[1] % 2 == 0
    return "cudnn" if fits and float(device.compute_capability) >= 8 else "xla"
