"""RWKV-7's two layers, with the official names. A CPU runs kernels in the place of the plain formulas."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.kernels import rwkv7 as fused
from unified_trainer.kernels.operators import Kernels
from unified_trainer.models import rwkv7_specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback
from unified_trainer_jax.kernels.wkv7 import kernels_of, run_path, select_path_name
from unified_trainer_jax.layers.base import Layer, Linear, Rngs
from unified_trainer_jax.layers.cache import Cache, Specs, state_spec
from unified_trainer_jax.layers.lookback import build_lookback


def _parameter(*shape: int) -> nnx.Param[Array]:
    return nnx.Param(jnp.zeros(shape))


class HeadNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight, self.bias, self.eps = _parameter(width), _parameter(width), eps

    def __call__(self, y: Array) -> Array:
        normal = jax.nn.standardize(y, variance=y.var(-1, keepdims=True), epsilon=self.eps)
        return normal.reshape(*y.shape[:2], -1) * self.weight[...] + self.bias[...]


class _Recurrent(Layer):
    x_k: nnx.Param[Array]
    head_size: int
    dtype: DTypeLike

    def prepare(self, context: BatchContext, cache: None) -> Lookback:
        return context.once(build_lookback)

    def new_cache(self) -> Specs:
        return {"input": state_spec(1, self.x_k.shape[-1])}

    def _path(self) -> str:
        return select_path_name(self.dtype, self.head_size)

    def _kernels(self) -> Kernels:
        return kernels_of("cpu", jnp.dtype(self.dtype).name, self.head_size)


class TimeMix(_Recurrent):
    def __init__(self, spec: rwkv7_specs.TimeMix, dtype: DTypeLike) -> None:
        width, vector = spec.width, partial(_parameter, 1, 1, spec.width)

        def low_rank(rank: int) -> tuple[nnx.Param[Array], nnx.Param[Array]]:
            return _parameter(width, rank), _parameter(rank, width)

        self.head_size, self.dtype = spec.head_size, dtype
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (vector() for _ in range(6))
        self.receptance, self.key, self.value, self.output = (Linear(width, width, dtype) for _ in range(4))
        self.w0, (self.w1, self.w2) = vector(), low_rank(spec.decay_rank)
        self.a0, (self.a1, self.a2) = vector(), low_rank(spec.a_rank)
        if spec.index:
            self.v0, (self.v1, self.v2) = vector(), low_rank(spec.v_rank)
        self.g1, self.g2 = low_rank(spec.g_rank)
        self.k_k, self.k_a = vector(), vector()
        self.r_k = _parameter(width // spec.head_size, spec.head_size)
        self.ln_x = HeadNorm(width, spec.group_norm_eps)
        if spec.initial_state:
            self.time_state = _parameter(*self.r_k.shape, spec.head_size)

    def new_cache(self) -> Specs:
        return {**super().new_cache(), "matrix": state_spec(*self.r_k.shape, self.head_size)}

    def __call__(
        self, x: Array, v_first: Array | None, lookback: Lookback, cache: Cache | None, rngs: Rngs
    ) -> tuple[Array, Array]:
        before, matrix = (cache.shift("input", x), cache.state("matrix")) if cache else (None, None)
        past = fused.Past(before, matrix, cache.unless_padding) if cache else None
        if self._path() == "cpu":
            y, v_first, matrix = fused.time_mix(self._kernels(), self, x, v_first, lookback, past, rngs)
        else:
            y, v_first, matrix = self._by_formulas(x, v_first, lookback, past or fused.Past(), rngs)
        if cache:
            cache.set_state("matrix", matrix)
        return y, v_first

    def _by_formulas(
        self, x: Array, v_first: Array | None, lookback: Lookback, past: fused.Past, rngs: Rngs
    ) -> tuple[Array, Array, Array]:
        def matmul(x: Array, factor: nnx.Param[Array]) -> Array:
            flat = x.reshape(-1, x.shape[-1]).astype(self.dtype)
            return (flat @ factor[...].astype(self.dtype)).reshape(*x.shape[:2], -1)

        def by_head(x: Array) -> Array:
            return x.reshape(*x.shape[:2], -1, self.head_size).astype(jnp.float32)

        change = lookback.token_shift(jnp, x, past.before)
        ratios = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        xr, xw, xk, xv, xa, xg = (x + ratio[...] * change for ratio in ratios)
        r, key, v = self.receptance(xr, rngs), self.key(xk, rngs), self.value(xv, rngs)
        w = jax.nn.log_sigmoid(self.w0[...] + matmul(jnp.tanh(matmul(xw, self.w1)), self.w2)) - 0.5
        rate = nnx.sigmoid(self.a0[...] + matmul(matmul(xa, self.a1), self.a2))
        g = matmul(nnx.sigmoid(matmul(xg, self.g1)), self.g2)
        if v_first is None:
            v_first = v
        else:
            v = v + (v_first - v) * nnx.sigmoid(self.v0[...] + matmul(matmul(xv, self.v1), self.v2))
        unit = by_head(key * self.k_k[...])
        unit = unit * jax.lax.rsqrt(jnp.maximum((unit * unit).sum(-1, keepdims=True), 1e-24))
        r, w, k, v, rate = map(by_head, (r, w, key * (1 + (rate - 1) * self.k_a[...]), v, rate))

        if mask := past.unless_padding:
            w, k, unit = mask(w, -jnp.inf), mask(k, 0), mask(unit, 0)
        matrix = jnp.zeros((len(x), *r.shape[2:], self.head_size)) if past.state is None else past.state
        wkv7, inputs = partial(run_path, self._path(), self.dtype), (r, w, k, v, -unit, unit * rate)
        initial = self.time_state[...] if hasattr(self, "time_state") else None
        with jax.default_matmul_precision("highest"):
            y, matrix = lookback.recur(jnp, wkv7, inputs, matrix, initial)
        bonus = (r * k * self.r_k[...]).sum(-1, keepdims=True) * v
        return self.output((self.ln_x(y) + bonus.reshape(x.shape)) * g, rngs), v_first, matrix


class ChannelMix(_Recurrent):
    def __init__(self, spec: rwkv7_specs.ChannelMix, dtype: DTypeLike) -> None:
        self.head_size, self.dtype = spec.head_size, dtype
        self.x_k = _parameter(1, 1, spec.width)
        self.key = Linear(spec.width, spec.inner_width, dtype)
        self.value = Linear(spec.inner_width, spec.width, dtype)

    def __call__(self, x: Array, lookback: Lookback, cache: Cache | None, rngs: Rngs) -> tuple[Array, None]:
        before = cache.shift("input", x) if cache else None
        if self._path() == "cpu":
            return fused.channel_mix(self._kernels(), self, x, lookback, before, rngs), None
        xk = x + self.x_k[...] * lookback.token_shift(jnp, x, before)
        return self.value(jnp.square(nnx.relu(self.key(xk, rngs))), rngs), None
