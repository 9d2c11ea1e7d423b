"""The Gated DeltaNet layer, with the recurrence in its chunked form."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models import delta_net
from unified_trainer.models.delta_net import CHUNK, DeltaState, causal_conv, chunked_delta_rule, unit_heads
from unified_trainer.models.forward import BatchContext, add_layers
from unified_trainer.models.lookback import Lookback
from unified_trainer_mlx.layers.base import Layer, RMSNorm, build_linear
from unified_trainer_mlx.layers.lookback import build_lookback
from unified_trainer_mlx.layers.mlp import gated
from unified_trainer_mlx.layers.scan import SCAN


class _Filters(nn.Module):
    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.weight = mx.zeros((channels, 1, size))


class DeltaNet(Layer):
    def __init__(self, spec: delta_net.DeltaNet, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec = spec
        add_layers(self, partial(build_linear, dtype=dtype), *spec.projections())
        self.conv1d, self.norm = _Filters(sum(spec.qkv_sizes), spec.conv_size), RMSNorm(spec.head_norm())
        self.A_log, self.dt_bias = mx.zeros(spec.heads), mx.zeros(spec.heads)

    def prepare(self, context: BatchContext, cache: DeltaState | None) -> Lookback:
        return context.once(build_lookback)

    def new_cache(self) -> DeltaState:
        return DeltaState()

    def __call__(
        self, x: mx.array, carry: Any, lookback: Lookback, cache: DeltaState | None
    ) -> tuple[mx.array, Any]:
        spec, state, (keys, _, _) = self.spec, cache or DeltaState(), self.spec.qkv_sizes
        projected, reset = lookback.spread(self.in_proj_qkv(x)), lookback.reset
        mixed = nn.silu(causal_conv(mx, projected, self.conv1d.weight, state, reset))
        q, k, v = mx.split(mixed, [keys, 2 * keys], -1)
        q, k = (
            mx.repeat(
                unit_heads(mx, mx.unflatten(y, -1, (-1, spec.key_size))), spec.heads // spec.key_heads, 2
            )
            for y in (q, k)
        )
        g = -mx.exp(self.A_log) * nn.softplus(self.in_proj_a(x) + self.dt_bias)
        rate = mx.sigmoid(self.in_proj_b(x).astype(mx.float32))
        g, rate = lookback.spread(g), lookback.spread(rate)
        inputs = q * spec.key_size**-0.5, k, mx.unflatten(v, -1, (-1, spec.head_size)), g, rate

        shape = len(x), spec.heads, spec.head_size, spec.key_size
        matrix = mx.zeros(shape) if state.matrix is None else state.matrix
        y, state.matrix = chunked_delta_rule(mx, SCAN, mx.arange(CHUNK), inputs, matrix, reset)
        y = self.norm(lookback.gather(y)).flatten(2)
        return self.out_proj(gated("silu", self.in_proj_z(x), y)), carry
