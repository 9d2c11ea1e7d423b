"""A decoder's norm, gate, convolution and attention through `decoder_cpu.cpp`, in both passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified_trainer.models.specs import Activation
from unified_trainer_torch.buffers import empty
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


def attention_kernels_for(queries: Tensor) -> Library | None:
    """Return the kernels if they apply. Each thread needs tasks, and one is at least a head in one row."""
    kernels, (rows, tokens, heads, _) = kernels_for(queries), queries.shape
    if kernels is None:
        return None  # `torch.compile` must not get to the number of threads, which it cannot trace.
    return kernels if tokens <= _MAX_TOKENS and rows * heads >= _least_tasks() else None


def _least_tasks() -> int:
    return 2 * torch.get_num_threads()


def reach_of(rows: int, tokens: int, window: int, starts: Tensor | None) -> Tensor:
    """Return how many tokens each one sees, itself included. `starts` is true at a document's first."""
    index = torch.arange(tokens, dtype=torch.int32).expand(rows, tokens)
    first = 0 if starts is None else (index * starts).cummax(1).values
    return (index + 1 - first).clamp(max=window).contiguous()


class Prefixes(NamedTuple):
    """The tokens at the start of each row to which all its documents attend."""

    lengths: Tensor
    """int32 [rows]"""
    window: int
    """The most tokens that a query sees, of its document and the prefix together."""


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Library, eps: float, x: Tensor, weight: Tensor) -> Tensor:
        ctx.call, ctx.constants = call, (x.shape[:-1].numel(), x.shape[-1], float(eps))
        ctx.save_for_backward(x, weight)
        call("norm_forward", *ctx.constants, x, weight, y := empty(x))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (tokens, width, _) = ctx.saved_tensors, ctx.constants
        grad_x, sums = empty(x), x.new_zeros(-(-tokens // _BLOCK), width)
        ctx.call("norm_backward", *ctx.constants, x, weight, grad.contiguous(), grad_x, sums)
        return None, None, grad_x, sums.sum(0)


class FusedGate(torch.autograd.Function):
    """`activation(gate) * up`, from those two, or from one tensor whose halves they are."""

    @staticmethod
    def forward(ctx: Any, call: Library, activation: Activation, *factors: Tensor) -> Tensor:
        inputs = [x.to(factors[0].dtype).contiguous() for x in factors]
        *leading, stride = inputs[0].shape
        y = empty(inputs[0], *leading, stride * len(inputs) // 2)
        ctx.call, ctx.constants = call, (y.shape[:-1].numel(), y.shape[-1], stride, activation == "gelu")
        ctx.save_for_backward(*inputs)
        call("gate_forward", *ctx.constants, *_addresses(inputs), y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [empty(x) for x in inputs]
        pointers = *_addresses(inputs), grad.contiguous(), *_addresses(gradients)
        ctx.call("gate_backward", *ctx.constants, *pointers)
        return None, None, *gradients


def _addresses(factors: list[Tensor]) -> list[int]:
    return [x.data_ptr() for x in (factors if len(factors) == 2 else factors[0].chunk(2, -1))]


class FusedConvolution(torch.autograd.Function):
    """SiLU after `models.delta_net.causal_conv` from an empty state, in fp32."""

    @staticmethod
    def forward(ctx: Any, call: Library, x: Tensor, weight: Tensor, reset: Tensor | None) -> Tensor:
        (rows, tokens, width), size = x.shape, weight.shape[-1]
        taps = weight[:, 0].flip(1).T.float().contiguous()
        inputs = x.contiguous(), taps, reach_of(rows, tokens, size, reset)
        ctx.call, ctx.constants = call, (rows * tokens, width, size)
        ctx.save_for_backward(*inputs)
        call("convolution_forward", *ctx.constants, *inputs, y := empty(taps, *x.shape))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, taps, reach), (tokens, width, size) = ctx.saved_tensors, ctx.constants
        grad_x, sums = empty(x), taps.new_zeros(-(-tokens // _BLOCK), size, width)
        outputs = grad_x, empty(taps, *x.shape), sums
        ctx.call("convolution_backward", *ctx.constants, x, taps, reach, grad.contiguous(), *outputs)
        return None, grad_x, sums.sum(0).T.flip(1)[:, None].contiguous(), None


def attention(
    call: Library,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reach: Tensor,
    rotation: tuple[Tensor, Tensor] | None = None,
    sinks: Tensor | None = None,
    prefixes: Prefixes | None = None,
) -> Tensor:
    """Attend over [rows, tokens, heads, head size], as far back as `reach_of` says, and to the prefixes.

    A task is a head of keys in one row. Where the threads would have too few, those heads are repeated.
    """
    group, tasks = q.shape[2] // k.shape[2], len(k) * k.shape[2]
    enough = (n for n in range(1, group) if group % n == 0 and n * tasks >= _least_tasks())
    cos, sin = rotation or (None, None)
    return _FusedAttention.apply(call, next(enough, group), q, k, v, cos, sin, reach, sinks, prefixes)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Library, copies: int, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        q, k, v = (x.to(k.dtype).contiguous() for x in (q, k, v))
        cos, sin, reach, sinks, prefixes = rest
        lengths, window = prefixes or (None, 0)
        cos, sin, sinks = (None if x is None else x.float().contiguous() for x in (cos, sin, sinks))
        ctx.call, ctx.copies = call, copies
        ctx.shape = *q.shape, k.shape[2] * copies, 0 if cos is None else len(cos), window
        ctx.save_for_backward(q, k, v, cos, sin, reach, lengths, sinks)
        k, v = _repeated(copies, k, v)
        call("attention_forward", *ctx.shape, q, k, v, cos, sin, reach, lengths, sinks, y := empty(q))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, cos, sin, reach, lengths, sinks = ctx.saved_tensors
        k, v = _repeated(ctx.copies, k, v)
        dq, dk, dv = (empty(x) for x in (q, k, v))
        d_sinks = None if sinks is None else sinks.new_zeros(len(q), len(sinks))
        inputs = q, k, v, cos, sin, reach, lengths, sinks, grad.contiguous()
        ctx.call("attention_backward", *ctx.shape, *inputs, dq, dk, dv, d_sinks)
        if ctx.copies > 1:
            dk, dv = (x.unflatten(2, (-1, ctx.copies)).sum(3) for x in (dk, dv))
        return None, None, dq, dk, dv, None, None, None, None if d_sinks is None else d_sinks.sum(0), None


def _repeated(copies: int, *tensors: Tensor) -> list[Tensor]:
    return [x if copies == 1 else x.repeat_interleave(copies, 2) for x in tensors]
