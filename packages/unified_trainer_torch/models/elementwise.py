"""Llama's element-wise steps, with backward passes that go over memory fewer times than autograd's.

Under `torch.compile` the plain formulas are used instead, and the compiler fuses them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, as [rows or 1, tokens, 1, head size / 2]."""


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of channels i and i + head size / 2 by its angle."""
    if not torch.compiler.is_compiling():
        return _Rotate.apply(x, *rotation)
    (cos, sin), (first, second) = rotation, x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    turned = x * torch.cat([cos, cos], -1)
    (first, second), (new_first, new_second) = x.chunk(2, -1), turned.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return turned.to(x.dtype)


class RMSNorm(nn.RMSNorm):
    """torch has a fused kernel for this on GPUs, but not on CPUs."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or torch.compiler.is_compiling():
            return super().forward(x)
        return _RMSNorm.apply(x, self.weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        # This is a layer norm with a mean of zero, but for the term that the mean adds to the gradient.
        x, weight, scale = ctx.saved_tensors
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return grad_x.add_((grad @ weight)[..., None] * scale / x.shape[-1]), grad_weight, None
