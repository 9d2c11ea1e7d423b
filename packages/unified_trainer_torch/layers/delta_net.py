"""The Gated DeltaNet layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.models import delta_net
from unified_trainer.models.delta_net import L2_EPS, DeltaState, causal_conv
from unified_trainer.models.forward import BatchContext, add_layers
from unified_trainer.models.lookback import Lookback
from unified_trainer_torch.kernels.delta_rule import gated_delta_rule
from unified_trainer_torch.layers import fused
from unified_trainer_torch.layers.base import Layer, build_linear, build_norm
from unified_trainer_torch.layers.elementwise import gated, rms_norm
from unified_trainer_torch.layers.lookback import build_lookback


class DeltaNet(Layer):
    in_proj_qkv: nn.Module
    in_proj_z: nn.Module
    in_proj_b: nn.Module
    in_proj_a: nn.Module
    out_proj: nn.Module

    def __init__(self, spec: delta_net.DeltaNet) -> None:
        super().__init__()
        self.spec, channels = spec, sum(spec.qkv_sizes)
        add_layers(self, build_linear, *spec.projections())
        self.conv1d = nn.Conv1d(channels, channels, spec.conv_size, groups=channels, bias=False)
        self.A_log, self.dt_bias = (
            nn.Parameter(torch.zeros(spec.heads)),
            nn.Parameter(torch.zeros(spec.heads)),
        )
        self.norm = build_norm(spec.head_norm())

    def prepare(self, context: BatchContext, cache: DeltaState | None) -> Lookback:
        return context.once(build_lookback)

    def new_cache(self) -> DeltaState:
        return DeltaState()

    def forward(
        self, x: Tensor, carry: Any, lookback: Lookback, cache: DeltaState | None
    ) -> tuple[Tensor, Any]:
        spec, state, reset = self.spec, cache or DeltaState(), lookback.reset
        projected = lookback.spread(self.in_proj_qkv(x))
        q, k, v = self._convolve(projected, reset, cache).split(list(spec.qkv_sizes), -1)
        q, k = _heads_of_length(spec.key_size**-0.5, q, spec.key_size), _heads_of_length(1, k, spec.key_size)
        v = torch.unflatten(v, -1, (-1, spec.head_size))
        if (group := spec.heads // spec.key_heads) > 1:
            q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)
        g = -self.A_log.exp() * F.softplus(self.in_proj_a(x) + self.dt_bias)
        rate = self.in_proj_b(x).float().sigmoid()
        g, rate = lookback.spread(g), lookback.spread(rate)
        y, state.matrix = gated_delta_rule(q, k, v, g, rate, state.matrix, reset)
        y = self.norm(lookback.gather(y)).flatten(2)
        return self.out_proj(gated("silu", self.in_proj_z(x), y)), carry

    def _convolve(self, x: Tensor, reset: Tensor | None, cache: DeltaState | None) -> Tensor:
        if cache is None and (kernels := fused.kernels_for(x)):
            return fused.convolution(kernels, x, self.conv1d.weight, reset)
        return F.silu(causal_conv(torch, x, self.conv1d.weight, cache or DeltaState(), reset))


def _heads_of_length(length: float, x: Tensor, size: int) -> Tensor:
    """Return `length` times `models.delta_net.unit_heads`, as an RMS norm, which has a kernel."""
    weight = x.new_full((size,), length * size**-0.5, dtype=torch.float32)
    return rms_norm(torch.unflatten(x, -1, (-1, size)), weight, L2_EPS / size)
