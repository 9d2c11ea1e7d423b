"""The attention layer. `dispatch.attend` chooses how it is computed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext, add_layers
from unified_trainer.models.rope import Rope
from unified_trainer_mlx import device
from unified_trainer_mlx.layers.base import Layer, build_linear, build_norm, position_ids
from unified_trainer_mlx.layers.dispatch import attend
from unified_trainer_mlx.layers.kv_cache import PLACEMENT, KVCache, Slots, plan_slots
from unified_trainer_mlx.layers.mask import Mask, build_mask

Rotate = Callable[[mx.array], mx.array]
Inputs = tuple[Mask | Slots, Rotate | None]


class Attention(Layer):
    def __init__(self, spec: specs.Attention, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec, self.dtype = spec, dtype
        add_layers(self, partial(build_linear, dtype=dtype), *spec.projections())
        add_layers(self, partial(build_norm, dtype=dtype), *spec.norms())
        if spec.sinks:
            self.sinks = mx.zeros(spec.heads)

    def prepare(self, context: BatchContext, cache: KVCache | None) -> Inputs:
        rotate = context.once(_rotation, self.spec.rope) if self.spec.rope else None
        return context.once(
            plan_slots if PLACEMENT in context.batch else build_mask, self.spec.window
        ), rotate

    def new_cache(self) -> KVCache | None:
        return None if self.spec.reuses_kv else KVCache.empty(self.spec, self.dtype)

    def __call__(
        self, x: mx.array, carry: Any, inputs: Inputs, cache: KVCache | None
    ) -> tuple[mx.array, Any]:
        spec, (mask, rotate), gate = self.spec, inputs, None
        if spec.fused_name:
            queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
            q, k, v = map(self._heads, mx.split(self[spec.fused_name](x), [queries, queries + keys], -1))
        else:
            q = self.q_proj(x)
            if spec.output_gate:
                q, gate = (y.flatten(2) for y in mx.split(mx.unflatten(q, -1, (spec.heads, -1)), 2, -1))
            q, (k, v) = self._heads(q), carry[spec.reuses_kv] if spec.reuses_kv else self._keys_and_values(x)
        if rotate and not spec.reuses_kv:  # `mx.compile` fails on keys that two blocks rotate alike.
            k = rotate(k)
        if isinstance(mask, Slots) and cache:  # Later blocks then read this cache, and need none.
            k, v = cache.extend(mask, k, v)
        if spec.stores_kv:
            carry = {**(carry or {}), spec.stores_kv: (k, v)}
        if spec.qk_norm:
            q = self.q_norm(q)
        q = (q if spec.query_factor == 1 else q * spec.query_factor).astype(v.dtype)
        y = attend(rotate(q) if rotate else q, k, v, mask, self.get("sinks"))
        return self[spec.output_name](y if gate is None else y * mx.sigmoid(gate)), carry

    def _keys_and_values(self, x: mx.array) -> tuple[mx.array, mx.array]:
        spec, k = self.spec, self._heads(self.k_proj(x))
        v = k if spec.values_from_keys else self._heads(self.v_proj(x))
        if spec.qk_norm:
            k = self.k_norm(k).astype(v.dtype)
        return k, self.v_norm(v).astype(v.dtype) if spec.norms_values else v

    def _heads(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (-1, self.spec.head_size)).swapaxes(1, 2)


def _rotation(context: BatchContext, rope: Rope) -> Rotate:
    """Return the function that rotates queries or keys. MLX's own kernel takes only consecutive positions."""
    placement = context.batch.get(PLACEMENT)
    # A CPU has no such kernel, and would take the sines again in each layer, which a single token feels.
    if rope.amplitude == 1 and (not device.on_cpu() if placement else context.position_ids is None):
        offset = mx.array(placement.starts, mx.int32) if placement else 0
        with np.errstate(divide="ignore"):
            periods = mx.array(1 / rope.frequencies())  # Which MLX calls frequencies
        return lambda x: mx.fast.rope(
            x, rope.size, traditional=False, base=None, scale=1.0, offset=offset, freqs=periods
        )
    angles = position_ids(context)[:, None, :, None] * mx.array(rope.frequencies())
    cos, sin = mx.cos(angles) * rope.amplitude, mx.sin(angles) * rope.amplitude

    def rotate(x: mx.array) -> mx.array:
        first, second, *rest = mx.split(x, 2 if rope.size == x.shape[-1] else [rope.size // 2, rope.size], -1)
        return mx.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], -1).astype(
            x.dtype
        )

    return rotate
