"""RWKV-7's two layers, with the official names. A CPU runs kernels in the place of the plain formulas."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.kernels import rwkv7 as fused
from unified_trainer.models import rwkv7_specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback
from unified_trainer.models.wkv7 import RecurrentState
from unified_trainer_torch.kernels.autograd import TorchKernels
from unified_trainer_torch.kernels.native import CPU_TYPES, cpu_kernels
from unified_trainer_torch.kernels.wkv7_operator import select_path_name, wkv7
from unified_trainer_torch.layers.base import Layer
from unified_trainer_torch.layers.lookback import build_lookback


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def _kernels_for(x: Tensor, head_size: int) -> TorchKernels | None:
    """Return the kernels where the recurrence takes the C++ path, on fp32 weights."""
    if torch.compiler.is_compiling() or not (x.is_cpu and x.dtype == torch.float32 and x.numel()):
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    if dtype not in CPU_TYPES or select_path_name(x.device, dtype, head_size) != "cpu":
        return None
    return TorchKernels(cpu_kernels(head_size, dtype), dtype)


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
        width, vector = spec.width, functools.partial(_parameter, 1, 1, spec.width)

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
        state = cache or RecurrentState()
        before, state.last_input = state.last_input, x[:, -1:]
        if kernels := _kernels_for(x, self.head_size):
            past = fused.Past(before, state.matrix) if cache else None
            y, v_first, state.matrix = fused.time_mix(kernels, self, x, v_first, lookback, past)
            return y, v_first

        def by_head(x: Tensor) -> Tensor:
            return x.unflatten(-1, (-1, self.head_size))

        change = lookback.token_shift(torch, x, before)
        ratios = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        xr, xw, xk, xv, xa, xg = (torch.addcmul(x, ratio, change) for ratio in ratios)
        r, key, v = self.receptance(xr), self.key(xk), self.value(xv)
        w = F.logsigmoid((torch.tanh(xw @ self.w1) @ self.w2).float() + self.w0) - 0.5
        rate = torch.sigmoid(xa @ self.a1 @ self.a2 + self.a0)
        g = torch.sigmoid(xg @ self.g1) @ self.g2
        if v_first is None:
            v_first = v
        else:
            v = v + (v_first - v) * torch.sigmoid(xv @ self.v1 @ self.v2 + self.v0)
        unit = F.normalize(by_head(key * self.k_k), dim=-1, eps=1e-12)
        r, w, k, v, rate = map(by_head, (r, w, key * (1 + (rate - 1) * self.k_a), v, rate))

        matrix = (
            w.new_zeros(len(x), *self.r_k.shape, self.head_size) if state.matrix is None else state.matrix
        )
        inputs = r, w, k, v, -unit, unit * rate
        y, state.matrix = lookback.recur(torch, _wkv7, inputs, matrix, self.time_state)
        norm = self.ln_x
        normal = F.layer_norm(y.to(norm.weight.dtype), [self.head_size], eps=norm.eps).flatten(2)
        bonus = (r * self.r_k * k).sum(-1, keepdim=True) * v
        return self.output((normal * norm.weight + norm.bias + bonus.flatten(2)) * g), v_first


class ChannelMix(_Recurrent):
    def __init__(self, spec: rwkv7_specs.ChannelMix) -> None:
        super().__init__()
        self.head_size = spec.head_size
        self.x_k = _parameter(1, 1, spec.width)
        self.key = nn.Linear(spec.width, spec.inner_width, bias=False)
        self.value = nn.Linear(spec.inner_width, spec.width, bias=False)

    def forward(self, x: Tensor, lookback: Lookback, cache: RecurrentState | None) -> tuple[Tensor, None]:
        state = cache or RecurrentState()
        before, state.last_input = state.last_input, x[:, -1:]
        if kernels := _kernels_for(x, self.head_size):
            return fused.channel_mix(kernels, self, x, lookback, before), None
        xk = torch.addcmul(x, self.x_k, lookback.token_shift(torch, x, before))
        return self.value(torch.relu(self.key(xk)).square()), None
