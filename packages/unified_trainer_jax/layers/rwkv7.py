"""RWKV-7, with its recurrence in the chunked form."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models import RWKV7Config
from unified_trainer.models.wkv7 import CHUNK, LayerState, chunked_wkv7
from unified_trainer_jax.layers.base import LanguageModel, Linear, drop

jax.tree_util.register_dataclass(LayerState)


def to_previous(x: Array, before: Array | None, reset: Array | None) -> Array:
    previous = jnp.concatenate([jnp.zeros_like(x[:, :1]) if before is None else before, x[:, :-1]], 1)
    return (previous if reset is None else jnp.where(reset[..., None], 0, previous)) - x


def _parameter(*shape: int) -> nnx.Param[Array]:
    return nnx.Param(jnp.zeros(shape))


def _norm(config: RWKV7Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config.width, epsilon=config.norm_eps, use_fast_variance=False, rngs=rngs)


class HeadNorm(nnx.Module):
    def __init__(self, config: RWKV7Config) -> None:
        self.weight, self.bias, self.eps = (
            _parameter(config.width),
            _parameter(config.width),
            config.group_norm_eps,
        )

    def __call__(self, y: Array) -> Array:
        normal = jax.nn.standardize(y, variance=y.var(-1, keepdims=True), epsilon=self.eps)
        return normal.reshape(*y.shape[:2], -1) * self.weight[...] + self.bias[...]


class TimeMix(nnx.Module):
    def __init__(self, config: RWKV7Config, layer: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width, vector = config.width, partial(_parameter, 1, 1, config.width)

        def low_rank(rank: int) -> tuple[nnx.Param[Array], nnx.Param[Array]]:
            return _parameter(width, rank), _parameter(rank, width)

        self.head_size, self.dtype = config.head_size, dtype
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (vector() for _ in range(6))
        self.receptance, self.key, self.value, self.output = (
            Linear(width, width, use_bias=False, dtype=dtype, rngs=rngs) for _ in range(4)
        )
        self.w0, (self.w1, self.w2) = vector(), low_rank(config.decay_low_rank)
        self.a0, (self.a1, self.a2) = vector(), low_rank(config.a_low_rank)
        if layer:
            self.v0, (self.v1, self.v2) = vector(), low_rank(config.v_low_rank)
        self.g1, self.g2 = low_rank(config.g_low_rank)
        self.k_k, self.k_a = vector(), vector()
        self.r_k = _parameter(width // config.head_size, config.head_size)
        self.ln_x = HeadNorm(config)

    def __call__(
        self, x: Array, first: Array | None, reset: Array | None, state: LayerState[Array]
    ) -> tuple[Array, Array]:
        def through(x: Array, factor: nnx.Param[Array]) -> Array:
            flat = x.reshape(-1, x.shape[-1]).astype(self.dtype) @ factor[...].astype(self.dtype)
            return flat.reshape(*x.shape[:2], -1)

        def by_head(x: Array) -> Array:
            return x.reshape(*x.shape[:2], -1, self.head_size).astype(jnp.float32)

        change = to_previous(x, state.att_input, reset)
        shares = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        xr, xw, xk, xv, xa, xg = (x + share[...] * change for share in shares)
        r, key, v = self.receptance(xr), self.key(xk), self.value(xv)
        w = jax.nn.log_sigmoid(self.w0[...] + through(jnp.tanh(through(xw, self.w1)), self.w2)) - 0.5
        rate = nnx.sigmoid(self.a0[...] + through(through(xa, self.a1), self.a2))
        g = through(nnx.sigmoid(through(xg, self.g1)), self.g2)
        if first is None:
            first = v
        else:
            v = v + (first - v) * nnx.sigmoid(self.v0[...] + through(through(xv, self.v1), self.v2))
        unit = by_head(key * self.k_k[...])
        unit = unit * jax.lax.rsqrt(jnp.maximum((unit * unit).sum(-1, keepdims=True), 1e-24))
        r, w, k, v, rate = map(by_head, (r, w, key * (1 + (rate - 1) * self.k_a[...]), v, rate))

        matrix = jnp.zeros((len(x), *r.shape[2:], self.head_size)) if state.matrix is None else state.matrix
        with jax.default_matmul_precision("highest"):
            inputs = (r, w, k, v, -unit, unit * rate)
            y, state.matrix = chunked_wkv7(jnp, jax.lax.scan, jnp.arange(CHUNK), inputs, matrix, reset)
        state.att_input = x[:, -1:]
        own = (r * k * self.r_k[...]).sum(-1, keepdims=True) * v
        return self.output((self.ln_x(y) + own.reshape(x.shape)) * g), first


class ChannelMix(nnx.Module):
    def __init__(self, config: RWKV7Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.x_k = _parameter(1, 1, config.width)
        self.key = Linear(config.width, config.ffn_width, use_bias=False, dtype=dtype, rngs=rngs)
        self.value = Linear(config.ffn_width, config.width, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array, reset: Array | None, state: LayerState[Array]) -> Array:
        xk = x + self.x_k[...] * to_previous(x, state.ffn_input, reset)
        state.ffn_input = x[:, -1:]
        return self.value(jnp.square(nnx.relu(self.key(xk))))


class Block(nnx.Module):
    def __init__(self, config: RWKV7Config, layer: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        if not layer:
            self.ln0 = _norm(config, rngs)
        self.ln1, self.att = _norm(config, rngs), TimeMix(config, layer, dtype, rngs)
        self.ln2, self.ffn = _norm(config, rngs), ChannelMix(config, dtype, rngs)
        self.dropout = nnx.Dropout(config.dropout)

    def __call__(
        self,
        x: Array,
        first: Array | None,
        reset: Array | None,
        state: LayerState[Array] | None,
        rngs: nnx.Rngs | None,
    ) -> tuple[Array, Array]:
        state = state or LayerState()
        mixed, first = self.att(self.ln1(x), first, reset, state)
        x = x + drop(self.dropout, mixed, rngs)
        return x + drop(self.dropout, self.ffn(self.ln2(x), reset, state), rngs), first


class RWKV7(LanguageModel):
    def __init__(self, config: RWKV7Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.dtype = dtype
        self.emb = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout)
        self.blocks = nnx.List([Block(config, layer, dtype, rngs) for layer in range(config.layers)])
        self.ln_out = _norm(config, rngs)
        self.head = Linear(config.width, config.vocab_size, use_bias=False, dtype=dtype, rngs=rngs)

    def new_cache(self) -> list[LayerState[Array]]:
        return [LayerState() for _ in self.blocks]

    def states(
        self,
        batch: Mapping[str, Any],
        cache: Sequence[LayerState[Array]] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Iterator[Array]:
        segments, first = batch.get("segment_ids"), None
        reset = None if segments is None else jnp.diff(segments, prepend=segments[:, :1]) != 0
        x = drop(self.dropout, self.blocks[0].ln0(self.emb(batch["input_ids"])), rngs)
        yield x
        for index, block in enumerate(self.blocks):
            x, first = self.run_block(block, (x, first, reset), cache[index] if cache else None, rngs)
            yield x

    def ends(self) -> tuple[nnx.LayerNorm, Linear]:
        return self.ln_out, self.head
