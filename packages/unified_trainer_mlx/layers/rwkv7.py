"""RWKV-7's two layers, with the official names. A CPU runs kernels in the place of the plain formulas."""

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.kernels import rwkv7 as fused
from unified_trainer.models import rwkv7_specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback
from unified_trainer.models.wkv7 import RecurrentState
from unified_trainer_mlx.kernels.wkv7 import chunked
from unified_trainer_mlx.layers.base import Fusable, Layer, Linear
from unified_trainer_mlx.layers.lookback import build_lookback, own_lookback


class HeadNorm(nn.LayerNorm):
    def __call__(self, y: mx.array) -> mx.array:
        return mx.fast.layer_norm(y, None, None, self.eps).flatten(2) * self.weight + self.bias


class _Recurrent(Layer, Fusable):
    def prepare(self, context: BatchContext, cache: RecurrentState | None) -> Lookback:
        return context.once(build_lookback)

    def new_cache(self) -> RecurrentState:
        return RecurrentState()


class TimeMix(_Recurrent):
    def __init__(self, spec: rwkv7_specs.TimeMix, dtype: mx.Dtype) -> None:
        super().__init__()
        width, vector = spec.width, lambda: mx.zeros((1, 1, spec.width))

        def low_rank(rank: int) -> tuple[mx.array, mx.array]:
            return mx.zeros((width, rank)), mx.zeros((rank, width))

        self.head_size, self.dtype = spec.head_size, dtype
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (vector() for _ in range(6))
        self.receptance, self.key, self.value, self.output = (Linear(width, width, dtype) for _ in range(4))
        self.w0, (self.w1, self.w2) = vector(), low_rank(spec.decay_rank)
        self.a0, (self.a1, self.a2) = vector(), low_rank(spec.a_rank)
        if spec.index:
            self.v0, (self.v1, self.v2) = vector(), low_rank(spec.v_rank)
        self.g1, self.g2 = low_rank(spec.g_rank)
        self.k_k, self.k_a = vector(), vector()
        self.r_k = mx.zeros((width // spec.head_size, spec.head_size))
        self.ln_x = HeadNorm(width, spec.group_norm_eps)
        if spec.initial_state:
            self.time_state = mx.zeros((*self.r_k.shape, spec.head_size))

    def __call__(
        self, x: mx.array, v_first: mx.array | None, lookback: Lookback, cache: RecurrentState | None
    ) -> tuple[mx.array, mx.array]:
        state = cache or RecurrentState()
        before, state.last_input = state.last_input, x[:, -1:]
        if self.kernels:
            past = fused.Past(before, state.matrix) if cache else None
            y, v_first, state.matrix = fused.time_mix(self.kernels, self, x, v_first, lookback, past)
            return y, v_first

        def matmul(x: mx.array, factor: mx.array) -> mx.array:
            return x.astype(self.dtype) @ factor.astype(self.dtype)

        def by_head(x: mx.array) -> mx.array:
            return mx.unflatten(x, -1, (-1, self.head_size)).astype(mx.float32)

        lookback = own_lookback(lookback, x)
        change = lookback.token_shift(mx, x, before)
        ratios = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        xr, xw, xk, xv, xa, xg = (x + ratio * change for ratio in ratios)
        r, key, v = self.receptance(xr), self.key(xk), self.value(xv)
        w = -mx.logaddexp(0, -(self.w0 + matmul(mx.tanh(matmul(xw, self.w1)), self.w2))) - 0.5
        rate = mx.sigmoid(self.a0 + matmul(matmul(xa, self.a1), self.a2))
        g = matmul(mx.sigmoid(matmul(xg, self.g1)), self.g2)
        if v_first is None:
            v_first = v
        else:
            v = v + (v_first - v) * mx.sigmoid(self.v0 + matmul(matmul(xv, self.v1), self.v2))
        unit = by_head(key * self.k_k)
        unit = unit * mx.rsqrt(mx.maximum(unit.square().sum(-1, keepdims=True), 1e-24))
        r, w, k, v, rate = map(by_head, (r, w, key * (1 + (rate - 1) * self.k_a), v, rate))

        matrix = mx.zeros((len(x), *r.shape[2:], self.head_size)) if state.matrix is None else state.matrix
        inputs = r, w, k, v, -unit, unit * rate
        y, state.matrix = lookback.recur(mx, chunked, inputs, matrix, self.get("time_state"))
        bonus = (r * k * self.r_k).sum(-1, keepdims=True) * v
        return self.output((self.ln_x(y) + bonus.flatten(2)) * g), v_first


class ChannelMix(_Recurrent):
    def __init__(self, spec: rwkv7_specs.ChannelMix, dtype: mx.Dtype) -> None:
        super().__init__()
        self.x_k = mx.zeros((1, 1, spec.width))
        self.key = Linear(spec.width, spec.inner_width, dtype)
        self.value = Linear(spec.inner_width, spec.width, dtype)

    def __call__(
        self, x: mx.array, lookback: Lookback, cache: RecurrentState | None
    ) -> tuple[mx.array, None]:
        state = cache or RecurrentState()
        before, state.last_input = state.last_input, x[:, -1:]
        if self.kernels:
            return fused.channel_mix(self.kernels, self, x, lookback, before), None
        xk = x + self.x_k * own_lookback(lookback, x).token_shift(mx, x, before)
        return self.value(mx.maximum(self.key(xk), 0).square()), None
