"""RWKV-7's two layers, with the official names."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from unified_trainer.models import rwkv7_specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback
from unified_trainer.models.wkv7 import RecurrentState
from unified_trainer_torch.kernels.wkv7_operator import wkv7
from unified_trainer_torch.layers.base import Layer
from unified_trainer_torch.layers.lookback import build_lookback
from unified_trainer_torch.layers.rwkv7_elementwise import Elementwise
from unified_trainer_torch.layers.rwkv7_fused import elementwise_for


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def _mix(
    ops: Elementwise, x: Tensor, before: Tensor | None, lookback: Lookback, *ratios: Tensor
) -> Sequence[Tensor]:
    """Return `ops.mix`, also after a shared prefix, where a token's predecessor may lie further back."""
    if lookback.predecessors is None:
        return ops.mix(x, before, lookback.reset, *ratios)
    change = lookback.token_shift(torch, x, before)
    return [torch.addcmul(x, ratio, change) for ratio in ratios]


def _wkv7(inputs: Sequence[Tensor], state: Tensor, reset: Tensor | None) -> tuple[Tensor, Tensor]:
    r, w, k, v, a, b = inputs
    return wkv7(r, w, k, v, a, b, state, reset=reset, clamped=True)


class _Recurrent(Layer):
    def prepare(self, context: BatchContext, cache: RecurrentState | None) -> Lookback:
        return context.once(build_lookback)

    def new_cache(self) -> RecurrentState:
        return RecurrentState()


class TimeMix(_Recurrent):
    def __init__(self, spec: rwkv7_specs.TimeMix) -> None:
        super().__init__()
        width, vector = spec.width, partial(_parameter, 1, 1, spec.width)

        def low_rank(rank: int) -> tuple[nn.Parameter, nn.Parameter]:
            return _parameter(width, rank), _parameter(rank, width)

        self.head_size = spec.head_size
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (vector() for _ in range(6))
        self.receptance, self.key, self.value, self.output = (
            nn.Linear(width, width, False) for _ in range(4)
        )
        self.w0, (self.w1, self.w2) = vector(), low_rank(spec.decay_rank)
        self.a0, (self.a1, self.a2) = vector(), low_rank(spec.a_rank)
        if spec.index:
            self.v0, (self.v1, self.v2) = vector(), low_rank(spec.v_rank)
        self.g1, self.g2 = low_rank(spec.g_rank)
        self.k_k, self.k_a = vector(), vector()
        self.r_k = _parameter(width // spec.head_size, spec.head_size)
        self.ln_x = nn.GroupNorm(width // spec.head_size, width, spec.group_norm_eps)
        self.time_state = _parameter(*self.r_k.shape, spec.head_size) if spec.initial_state else None

    def forward(
        self, x: Tensor, v_first: Tensor | None, lookback: Lookback, cache: RecurrentState | None
    ) -> tuple[Tensor, Tensor]:
        state, ops = cache or RecurrentState(), elementwise_for(x, self.head_size)
        ratios = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        xr, xw, xk, xv, xa, xg = _mix(ops, x, state.last_input, lookback, *ratios)
        r, key, v = self.receptance(xr), self.key(xk), self.value(xv)
        decay = torch.tanh(xw @ self.w1) @ self.w2
        rate = xa @ self.a1 @ self.a2
        g = torch.sigmoid(xg @ self.g1) @ self.g2
        if v_first is None:
            v_first = v
        else:
            v = ops.values(v, v_first, xv @ self.v1 @ self.v2, self.v0)
        w, k, a, b = ops.keys(key, decay, rate, self.w0, self.a0, self.k_k, self.k_a)
        inputs = [ops.by_head(one) for one in (r, w, k, v, a, b)]
        matrix = (
            w.new_zeros(len(x), *self.r_k.shape, self.head_size) if state.matrix is None else state.matrix
        )
        y, state.matrix = lookback.recur(torch, _wkv7, inputs, matrix, self.time_state)
        state.last_input = x[:, -1:]
        y = ops.readout(self.ln_x.eps, y.flatten(2), r, k, v, g, self.ln_x.weight, self.ln_x.bias, self.r_k)
        return self.output(y), v_first


class ChannelMix(_Recurrent):
    def __init__(self, spec: rwkv7_specs.ChannelMix) -> None:
        super().__init__()
        self.head_size = spec.head_size
        self.x_k = _parameter(1, 1, spec.width)
        self.key = nn.Linear(spec.width, spec.inner_width, bias=False)
        self.value = nn.Linear(spec.inner_width, spec.width, bias=False)

    def forward(self, x: Tensor, lookback: Lookback, cache: RecurrentState | None) -> tuple[Tensor, None]:
        state, ops = cache or RecurrentState(), elementwise_for(x, self.head_size)
        [xk] = _mix(ops, x, state.last_input, lookback, self.x_k)
        state.last_input = x[:, -1:]
        return self.value(ops.squared_relu(self.key(xk))), None
