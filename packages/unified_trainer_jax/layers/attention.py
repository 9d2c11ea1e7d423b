"""The attention layer. `dispatch.attend` chooses how it is computed."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext, add_layers
from unified_trainer_jax.layers.base import (
    Layer,
    Linear,
    RMSNorm,
    Rngs,
    build_linear,
    build_norm,
)
from unified_trainer_jax.layers.blockwise import attend_to_cache
from unified_trainer_jax.layers.cache import Cache, Specs, tokens_spec
from unified_trainer_jax.layers.dispatch import attend
from unified_trainer_jax.layers.mask import Mask, build_mask
from unified_trainer_jax.layers.rotation import Rotation, build_rotation, rotate

Inputs = tuple[Rotation | None, Mask]


class Attention(Layer):
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    q_norm: RMSNorm
    k_norm: RMSNorm
    v_norm: RMSNorm

    def __init__(self, spec: specs.Attention, dtype: DTypeLike) -> None:
        self.spec, self.dtype = spec, dtype
        add_layers(self, partial(build_linear, dtype=dtype), *spec.projections())
        add_layers(self, partial(build_norm, dtype=dtype), *spec.norms())
        self.sinks = nnx.Param(jnp.zeros(spec.heads)) if spec.sinks else None

    def prepare(self, context: BatchContext, cache: None) -> Inputs:
        rotation = context.once(build_rotation, self.spec.rope) if self.spec.rope else None
        return rotation, context.once(build_mask, self.spec.window)

    def new_cache(self) -> Specs:
        """Return the specs of the keys and values. A layer that reuses another's gets that one's cache."""
        entry = tokens_spec(self.spec.kv_heads, self.spec.head_size, dtype=self.dtype)
        return {} if self.spec.reuses_kv else {"keys": entry, "values": entry}

    def __call__(
        self, x: Array, carry: Any, inputs: Inputs, cache: Cache | None, rngs: Rngs
    ) -> tuple[Array, Any]:
        spec, (rotation, mask), gate = self.spec, inputs, None
        if spec.fused_name:
            fused = self._heads(getattr(self, spec.fused_name)(x, rngs))
            q, k, v = jnp.split(fused, [spec.heads, spec.heads + spec.kv_heads], 2)
        else:
            q = self._heads(self.q_proj(x, rngs))
            if not spec.reuses_kv:
                k, v = self._keys_and_values(x, rngs)
            elif not cache:
                k, v = carry[spec.reuses_kv]
        if spec.stores_kv and not cache:
            carry = {**(carry or {}), spec.stores_kv: (k, v)}
        if spec.output_gate:
            q, gate = q[:, :, ::2], q[:, :, 1::2].reshape(*x.shape[:2], -1)
        if spec.qk_norm:
            q = self.q_norm(q)
        q = (q if spec.query_factor == 1 else q * spec.query_factor).astype(self.dtype)
        sinks = None if self.sinks is None else self.sinks[...]
        if not cache:
            y = attend(q, k, v, mask, sinks, rotation)
        else:
            if not spec.reuses_kv:
                cache.append("keys", rotate(k, rotation))
                cache.append("values", v)
            y = attend_to_cache(rotate(q, rotation), cache, spec.window, sinks)
        return getattr(self, spec.output_name)(y if gate is None else y * nnx.sigmoid(gate), rngs), carry

    def _keys_and_values(self, x: Array, rngs: Rngs) -> tuple[Array, Array]:
        spec, k = self.spec, self._heads(self.k_proj(x, rngs))
        v = k if spec.values_from_keys else self._heads(self.v_proj(x, rngs))
        if spec.qk_norm:
            k = self.k_norm(k).astype(v.dtype)
        return k, self.v_norm(v).astype(v.dtype) if spec.norms_values else v

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.spec.head_size)
