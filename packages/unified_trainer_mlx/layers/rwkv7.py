"""RWKV-7, with its recurrence in the chunked form."""

from collections.abc import Iterator, Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models import RWKV7Config
from unified_trainer.models.wkv7 import CHUNK, LayerState, chunked_wkv7, scan_by_loop
from unified_trainer_mlx.layers.base import Dropout, LanguageModel, Linear

# The gradient of a split is one concatenation. That of each index would be as large as the whole.
_SCAN = scan_by_loop(mx.stack, lambda x: [part.squeeze(0) for part in mx.split(x, len(x))])


def to_previous(x: mx.array, before: mx.array | None, reset: mx.array | None) -> mx.array:
    previous = mx.concatenate([mx.zeros_like(x[:, :1]) if before is None else before, x[:, :-1]], 1)
    return (previous if reset is None else mx.where(reset[..., None], 0, previous)) - x


class HeadNorm(nn.LayerNorm):
    def __call__(self, y: mx.array) -> mx.array:
        return mx.fast.layer_norm(y, None, None, self.eps).flatten(2) * self.weight + self.bias


class TimeMix(nn.Module):
    def __init__(self, config: RWKV7Config, layer: int, dtype: mx.Dtype) -> None:
        super().__init__()
        width, vector = config.width, lambda: mx.zeros((1, 1, config.width))

        def low_rank(rank: int) -> tuple[mx.array, mx.array]:
            return mx.zeros((width, rank)), mx.zeros((rank, width))

        self.head_size, self.dtype = config.head_size, dtype
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (vector() for _ in range(6))
        self.receptance, self.key, self.value, self.output = (
            Linear(width, width, dtype, bias=False) for _ in range(4)
        )
        self.w0, (self.w1, self.w2) = vector(), low_rank(config.decay_low_rank)
        self.a0, (self.a1, self.a2) = vector(), low_rank(config.a_low_rank)
        if layer:
            self.v0, (self.v1, self.v2) = vector(), low_rank(config.v_low_rank)
        self.g1, self.g2 = low_rank(config.g_low_rank)
        self.k_k, self.k_a = vector(), vector()
        self.r_k = mx.zeros((width // config.head_size, config.head_size))
        self.ln_x = HeadNorm(width, config.group_norm_eps)

    def __call__(
        self, x: mx.array, first: mx.array | None, reset: mx.array | None, state: LayerState[mx.array]
    ) -> tuple[mx.array, mx.array]:
        def through(x: mx.array, factor: mx.array) -> mx.array:
            return x.astype(self.dtype) @ factor.astype(self.dtype)

        def by_head(x: mx.array) -> mx.array:
            return mx.unflatten(x, -1, (-1, self.head_size)).astype(mx.float32)

        change = to_previous(x, state.att_input, reset)
        shares = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        xr, xw, xk, xv, xa, xg = (x + share * change for share in shares)
        r, key, v = self.receptance(xr), self.key(xk), self.value(xv)
        w = -mx.logaddexp(0, -(self.w0 + through(mx.tanh(through(xw, self.w1)), self.w2))) - 0.5
        rate = mx.sigmoid(self.a0 + through(through(xa, self.a1), self.a2))
        g = through(mx.sigmoid(through(xg, self.g1)), self.g2)
        if first is None:
            first = v
        else:
            v = v + (first - v) * mx.sigmoid(self.v0 + through(through(xv, self.v1), self.v2))
        unit = by_head(key * self.k_k)
        unit = unit * mx.rsqrt(mx.maximum(unit.square().sum(-1, keepdims=True), 1e-24))
        r, w, k, v, rate = map(by_head, (r, w, key * (1 + (rate - 1) * self.k_a), v, rate))

        matrix = mx.zeros((len(x), *r.shape[2:], self.head_size)) if state.matrix is None else state.matrix
        inputs = (r, w, k, v, -unit, unit * rate)
        y, state.matrix = chunked_wkv7(mx, _SCAN, mx.arange(CHUNK), inputs, matrix, reset)
        state.att_input = x[:, -1:]
        own = (r * k * self.r_k).sum(-1, keepdims=True) * v
        return self.output((self.ln_x(y) + own.flatten(2)) * g), first


class ChannelMix(nn.Module):
    def __init__(self, config: RWKV7Config, dtype: mx.Dtype) -> None:
        super().__init__()
        self.x_k = mx.zeros((1, 1, config.width))
        self.key = Linear(config.width, config.ffn_width, dtype, bias=False)
        self.value = Linear(config.ffn_width, config.width, dtype, bias=False)

    def __call__(self, x: mx.array, reset: mx.array | None, state: LayerState[mx.array]) -> mx.array:
        xk = x + self.x_k * to_previous(x, state.ffn_input, reset)
        state.ffn_input = x[:, -1:]
        return self.value(mx.maximum(self.key(xk), 0).square())


class Block(nn.Module):
    def __init__(self, config: RWKV7Config, layer: int, dtype: mx.Dtype) -> None:
        super().__init__()
        if not layer:
            self.ln0 = nn.LayerNorm(config.width, config.norm_eps)
        self.ln1, self.att = nn.LayerNorm(config.width, config.norm_eps), TimeMix(config, layer, dtype)
        self.ln2, self.ffn = nn.LayerNorm(config.width, config.norm_eps), ChannelMix(config, dtype)
        self.dropout = Dropout(config.dropout)

    def __call__(
        self, x: mx.array, first: mx.array | None, reset: mx.array | None, state: LayerState[mx.array] | None
    ) -> tuple[mx.array, mx.array]:
        state = state or LayerState()
        mixed, first = self.att(self.ln1(x), first, reset, state)
        x = x + self.dropout(mixed)
        return x + self.dropout(self.ffn(self.ln2(x), reset, state)), first


class RWKV7(LanguageModel):
    def __init__(self, config: RWKV7Config, dtype: mx.Dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.emb = nn.Embedding(config.vocab_size, config.width)
        self.dropout = Dropout(config.dropout)
        self.blocks = [Block(config, layer, dtype) for layer in range(config.layers)]
        self.ln_out = nn.LayerNorm(config.width, config.norm_eps)
        self.head = Linear(config.width, config.vocab_size, dtype, bias=False)

    def new_cache(self) -> list[LayerState[mx.array]]:
        return [LayerState() for _ in self.blocks]

    def states(
        self, batch: Mapping[str, mx.array], cache: Sequence[LayerState[mx.array]] | None = None
    ) -> Iterator[mx.array]:
        segments, first, reset = batch.get("segment_ids"), None, None
        if segments is not None:
            reset = mx.not_equal(segments, mx.concatenate([segments[:, :1], segments[:, :-1]], 1))
        x = self.dropout(self.blocks[0].ln0(self.emb(batch["input_ids"])))
        yield x
        for index, block in enumerate(self.blocks):
            x, first = self.run_block(block, (x, first), reset, cache[index] if cache else None)
            yield x

    def ends(self) -> tuple[nn.Module, mx.array]:
        return self.ln_out, self.head.weight
