"""The Gated DeltaNet layer, with the recurrence in its chunked form."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models import delta_net
from unified_trainer.models.delta_net import CHUNK, DeltaState, causal_conv, chunked_delta_rule, unit_heads
from unified_trainer.models.forward import BatchContext, add_layers
from unified_trainer.models.lookback import Lookback
from unified_trainer_jax.layers.base import Layer, Linear, RMSNorm, Rngs, build_linear
from unified_trainer_jax.layers.cache import Cache, Specs, state_spec
from unified_trainer_jax.layers.lookback import build_lookback
from unified_trainer_jax.layers.mlp import gated


class _Filters(nnx.Module):
    def __init__(self, channels: int, size: int) -> None:
        self.weight = nnx.Param(jnp.zeros((channels, 1, size)))


class DeltaNet(Layer):
    in_proj_qkv: Linear
    in_proj_z: Linear
    in_proj_b: Linear
    in_proj_a: Linear
    out_proj: Linear

    def __init__(self, spec: delta_net.DeltaNet, dtype: DTypeLike) -> None:
        self.spec = spec
        add_layers(self, partial(build_linear, dtype=dtype), *spec.projections())
        self.conv1d, self.norm = _Filters(sum(spec.qkv_sizes), spec.conv_size), RMSNorm(spec.head_norm())
        self.A_log, self.dt_bias = nnx.Param(jnp.zeros(spec.heads)), nnx.Param(jnp.zeros(spec.heads))

    def prepare(self, context: BatchContext, cache: None) -> Lookback:
        return context.once(build_lookback)

    def new_cache(self) -> Specs:
        spec = self.spec
        return {
            "inputs": state_spec(spec.conv_size - 1, sum(spec.qkv_sizes)),
            "matrix": state_spec(spec.heads, spec.head_size, spec.key_size),
        }

    def __call__(
        self, x: Array, carry: Any, lookback: Lookback, cache: Cache | None, rngs: Rngs
    ) -> tuple[Array, Any]:
        spec, (keys, _, _), reset = self.spec, self.spec.qkv_sizes, lookback.reset
        projected = lookback.spread(self.in_proj_qkv(x, rngs))
        before = DeltaState(cache.shift("inputs", projected) if cache else None)
        mixed = nnx.silu(causal_conv(jnp, projected, self.conv1d.weight[...], before, reset))
        q, k, v = jnp.split(mixed, [keys, 2 * keys], -1)
        q, k = (
            unit_heads(jnp, y.reshape(*y.shape[:2], -1, spec.key_size)).repeat(
                spec.heads // spec.key_heads, 2
            )
            for y in (q, k)
        )
        g = -jnp.exp(self.A_log[...]) * nnx.softplus(self.in_proj_a(x, rngs) + self.dt_bias[...])
        rate = nnx.sigmoid(self.in_proj_b(x, rngs).astype(jnp.float32))
        if cache:
            g, rate = cache.unless_padding(g), cache.unless_padding(rate)
        g, rate = lookback.spread(g), lookback.spread(rate)
        inputs = q * spec.key_size**-0.5, k, v.reshape(*v.shape[:2], -1, spec.head_size), g, rate

        shape = len(x), spec.heads, spec.head_size, spec.key_size
        matrix = cache.state("matrix") if cache else jnp.zeros(shape)
        with jax.default_matmul_precision("highest"):
            y, matrix = chunked_delta_rule(jnp, jax.lax.scan, jnp.arange(CHUNK), inputs, matrix, reset)
        if cache:
            cache.set_state("matrix", matrix)
        y = gated("silu", self.in_proj_z(x, rngs), self.norm(lookback.gather(y)).reshape(*x.shape[:2], -1))
        return self.out_proj(y, rngs), carry
