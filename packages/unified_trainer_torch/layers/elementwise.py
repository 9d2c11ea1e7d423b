"""Element-wise steps, with backward passes that go over memory fewer times than autograd's.

Large ones on a CPU go to `fused.py`. Under `torch.compile` the plain formulas are used, and it fuses them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from unified_trainer.kernels.wkv7 import asked_path
from unified_trainer.models.specs import Activation, Norm
from unified_trainer_torch.frozen_matrix import recomputable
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


def gated(activation: Activation, *factors: Tensor) -> Tensor:
    """Return `activation(gate) * up` in the gate's type, from those two or from the halves of one tensor.

    The first factor is computed again for the backward pass, not kept.
    """
    gate, up = factors if len(factors) == 2 else factors[0].chunk(2, -1)
    if torch.compiler.is_compiling():
        return _activate(activation, gate) * up.to(gate.dtype)
    if kernels := fused.kernels_for(gate):
        function = partial(fused.gate, kernels, activation)
    elif not torch.is_grad_enabled():
        return _activate(activation, gate).mul_(up.to(gate.dtype))
    else:
        function, factors = partial(_Gate.apply, activation), (gate, up.to(gate.dtype))
    return recomputable(function(*factors), function, *factors)


def _activate(activation: Activation, x: Tensor) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate="tanh")


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return _activate(activation, gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        if ctx.activation == "silu":
            torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        else:
            grad_gate = torch.ops.aten.gelu_backward(grad_gate, gate, approximate="tanh")
        return None, grad_gate, _activate(ctx.activation, gate).mul_(grad)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Return an RMS norm in fp32, with our kernel on a CPU, where torch has no fused one."""
    x = x.float()
    if not (kernels := fused.kernels_for(x)):
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    norm = partial(fused.norm, kernels, eps)
    sources = x.contiguous(), x.new_ones(x.shape[-1]) if weight is None else weight
    return recomputable(norm(*sources), norm, *sources)


class RMSNorm(nn.Module):
    def __init__(self, spec: Norm) -> None:
        super().__init__()
        self.eps, self.adds_one = spec.eps, spec.kind == "rms_plus_one"
        self.weight = nn.Parameter(torch.ones(spec.width)) if spec.parameters() else None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight + 1 if self.weight is not None and self.adds_one else self.weight
        return rms_norm(x, weight, self.eps)


class LayerNorm(nn.LayerNorm):
    """It takes no kernel beside another path of WKV7, which `torch.func` and second derivatives need."""

    def forward(self, x: Tensor) -> Tensor:
        kernels = x.dtype == self.weight.dtype == torch.float32 and fused.kernels_for(x)
        if kernels and asked_path() in (None, "cpu"):
            return fused.norm(kernels, self.eps, x, self.weight, self.bias)
        return super().forward(x)
