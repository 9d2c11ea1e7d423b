"""The attention layer. `dispatch.attend` chooses how it is computed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.rope import Rope
from unified_trainer_jax.layers.base import (
    Layer,
    Linear,
    RMSNorm,
    Rngs,
    build_linear,
    build_norm,
    position_ids,
)
from unified_trainer_jax.layers.dispatch import KVCache, attend
from unified_trainer_jax.layers.mask import Mask, build_mask

Rotation = tuple[Array, Array]
"""Cosines and sines, as [rows or 1, tokens, 1, head size / 2]."""
Inputs = tuple[Rotation | None, Mask]


class Attention(Layer):
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    q_norm: RMSNorm
    k_norm: RMSNorm

    def __init__(self, spec: specs.Attention, dtype: DTypeLike) -> None:
        self.spec = spec
        for projection in spec.projections():
            setattr(self, projection.name, build_linear(projection, dtype))
        for norm in spec.norms():
            setattr(self, norm.name, build_norm(norm, dtype))

    def prepare(self, context: BatchContext, cache: KVCache | None) -> Inputs:
        rotation = context.once(_rotation, self.spec.rope) if self.spec.rope else None
        return rotation, context.once(build_mask, self.spec.window, cache.capacity if cache else None)

    def new_cache(self) -> KVCache:
        return KVCache()

    def __call__(
        self, x: Array, carry: Any, inputs: Inputs, cache: KVCache | None, rngs: Rngs
    ) -> tuple[Array, Any]:
        spec, (rotation, mask) = self.spec, inputs
        by_head = (*x.shape[:2], -1, spec.head_size)
        if spec.fused_name:
            fused = getattr(self, spec.fused_name)(x, rngs).reshape(by_head)
            q, k, v = jnp.split(fused, [spec.heads, spec.heads + spec.kv_heads], 2)
        else:
            q, k, v = (layer(x, rngs).reshape(by_head) for layer in (self.q_proj, self.k_proj, self.v_proj))
        if spec.qk_norm_eps is not None:
            q = self.q_norm(q.astype(jnp.float32)).astype(v.dtype)
            k = self.k_norm(k.astype(jnp.float32)).astype(v.dtype)
        if rotation is not None:
            q, k = _rotate(q, rotation), _rotate(k, rotation)
        return getattr(self, spec.output_name)(attend(q, k, v, mask, cache), rngs), carry


def _rotation(context: BatchContext, rope: Rope) -> Rotation:
    positions = position_ids(context)
    # Where it can, make constants: XLA would compute these again inside each operation that reads them.
    with jax.ensure_compile_time_eval():
        angles = positions[..., None, None].astype(jnp.float32) * rope.frequencies()
        return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: Array, rotation: Rotation) -> Array:
    cos, sin = rotation
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
