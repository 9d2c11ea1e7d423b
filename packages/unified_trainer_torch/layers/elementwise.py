"""Element-wise steps, with backward passes that go over memory fewer times than autograd's.

Large ones on a CPU go to `fused.py`. Under `torch.compile` the plain formulas are used, and it fuses them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from unified_trainer.models.specs import Activation, Norm
from unified_trainer_torch.frozen import recomputable
from unified_trainer_torch.layers import fused

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, as [rows or 1, tokens, 1, head size / 2]."""


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotate each pair of channels i and i + head size / 2 by its angle."""
    if not torch.compiler.is_compiling():
        return _Rotate.apply(x, *rotation)
    (cos, sin), (first, second) = rotation, x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    rotated = x * torch.cat([cos, cos], -1)
    (first, second), (new_first, new_second) = x.chunk(2, -1), rotated.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return rotated.to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`. The first factor is computed again for the backward pass, not kept."""
    if torch.compiler.is_compiling():
        return F.silu(gate) * up
    kernels = fused.kernels_for(gate)
    function = partial(fused.FusedGate.apply, kernels) if kernels else _SwiGLU.apply
    return recomputable(function(gate, up), function, gate, up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, F.silu(gate).mul_(grad)


def gated(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """Return `activation(gate) * up`, in the type of the gate."""
    up = up.to(gate.dtype)
    return swiglu(gate, up) if activation == "silu" else F.gelu(gate, approximate="tanh") * up


class RMSNorm(nn.Module):
    """An RMS norm in fp32, with our kernel on a CPU, where torch has no fused one."""

    def __init__(self, spec: Norm) -> None:
        super().__init__()
        self.eps, self.adds_one = spec.eps, spec.kind == "rms_plus_one"
        self.weight = nn.Parameter(torch.ones(spec.width)) if spec.parameters() else None

    def forward(self, x: Tensor) -> Tensor:
        x, weight = x.float(), self.weight + 1 if self.weight is not None and self.adds_one else self.weight
        if not (kernels := fused.kernels_for(x)):
            return F.rms_norm(x, x.shape[-1:], weight, self.eps)
        norm = partial(fused.FusedNorm.apply, kernels, self.eps)
        sources = x.contiguous(), x.new_ones(x.shape[-1]) if weight is None else weight
        return recomputable(norm(*sources), norm, *sources)
