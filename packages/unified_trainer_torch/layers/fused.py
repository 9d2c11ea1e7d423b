"""A decoder's norm, gate and causal attention through `kernels/decoder_cpu.cpp`, forward and backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified_trainer_torch.kernels.native import Library, decoder_kernels

_BLOCK = 32
"""The size of a block in the kernels."""
_MIN_ELEMENTS = 1 << 15
"""Below this, a call costs more than it gains."""
_MAX_TOKENS = 2048
"""Attention's kernel keeps a whole head in the cache."""


def kernels_for(x: Tensor) -> Library | None:
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() < _MIN_ELEMENTS or x.shape[-1] % _BLOCK:
        return None
    return decoder_kernels(x.dtype)


def attention_kernels_for(keys: Tensor) -> Library | None:
    """Return the kernels if they apply. Each thread needs tasks, and one is a head of keys in one row."""
    kernels, (rows, tokens, heads, _) = kernels_for(keys), keys.shape
    if kernels is None:
        return None  # `torch.compile` must not get to the number of threads, which it cannot trace.
    return kernels if tokens <= _MAX_TOKENS and rows * heads >= 2 * torch.get_num_threads() else None


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Library, eps: float, x: Tensor, weight: Tensor) -> Tensor:
        ctx.call, ctx.constants = call, (x.shape[:-1].numel(), x.shape[-1], float(eps))
        ctx.save_for_backward(x, weight)
        call("norm_forward", *ctx.constants, x, weight, y := torch.empty_like(x))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (tokens, width, _) = ctx.saved_tensors, ctx.constants
        grad_x, sums = torch.empty_like(x), x.new_zeros(-(-tokens // _BLOCK), width)
        ctx.call("norm_backward", *ctx.constants, x, weight, grad.contiguous(), grad_x, sums)
        return None, None, grad_x, sums.sum(0)


class FusedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Library, gate: Tensor, up: Tensor) -> Tensor:
        ctx.call, gate, up = call, gate.contiguous(), up.to(gate.dtype).contiguous()
        ctx.save_for_backward(gate, up)
        call("gate_forward", gate.numel(), gate, up, y := torch.empty_like(gate))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gradients = torch.empty_like(gate), torch.empty_like(up)
        ctx.call("gate_backward", gate.numel(), gate, up, grad.contiguous(), *gradients)
        return None, *gradients


class FusedAttention(torch.autograd.Function):
    """Causal attention over [rows, tokens, heads, head size], rotated if `cos` and `sin` are given."""

    @staticmethod
    def forward(ctx: Any, call: Library, q: Tensor, k: Tensor, v: Tensor, cos: Any, sin: Any) -> Tensor:
        q, k, v = (x.to(k.dtype).contiguous() for x in (q, k, v))
        inputs: list[Any] = [q, k, v, *(None if x is None else x.float().contiguous() for x in (cos, sin))]
        ctx.call, ctx.shape = call, (*q.shape, k.shape[2], 0 if cos is None else len(cos))
        ctx.save_for_backward(*inputs)
        call("attention_forward", *ctx.shape, *inputs, y := torch.empty_like(q))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in inputs[:3]]
        ctx.call("attention_backward", *ctx.shape, *inputs, grad.contiguous(), *gradients)
        return None, *gradients, None, None
