"""Faster fp32 products on AMD CPUs, where torch's default, MKL, is slower and does not use AVX-512.

Within `fast_cpu_matmul()`, a large `F.linear` takes another path, forward and backward, and modules stay as
they are. A built-in model uses `product_cpu.cpp`, which is faster for a weight's gradient and keeps
no program for each shape. In a user's model, with AVX-512, it becomes a 1 x 1 convolution, which torch hands
to oneDNN and every transform understands. The choice follows a rule, never a timing, so that a resumed run
rounds as an unbroken one does.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from unified_trainer.utils.platform import FAST_MATMUL_ENV, cxx_compiler, fast_matmul_allowed
from unified_trainer_torch.buffers import empty
from unified_trainer_torch.kernels.native import Library, decoder_kernels

_MIN_MULTIPLICATIONS = 1 << 24
"""Below this, setting a product up costs more than it gains."""
_MIN_ROWS = 16
"""With fewer, copying the other matrix costs more than the product."""


def _is_large(rows: Tensor, outputs: int) -> bool:
    return rows.ndim >= 2 and rows.numel() * outputs >= _MIN_MULTIPLICATIONS and rows.shape[-2] >= _MIN_ROWS


def _linear_as_convolution(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_large(input, len(weight)):
        return F.linear(input, weight, bias)
    # With one thread and fewer than 16 images, torch would not hand it to oneDNN.
    count = math.gcd(input.shape[:-1].numel(), 16)
    images = input.reshape(count, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)  # Channels last: no copy
    kernel = weight[:, None, None].permute(0, 3, 1, 2)
    return F.conv2d(images, kernel, bias).permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def _linear_by_kernel(
    otherwise: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if not (kernels := _kernels_for(input, weight, len(weight))):
        return otherwise(input, weight, bias)
    y = _Linear.apply(kernels, input.flatten(0, -2), weight)
    if input.ndim > 2:  # The gradient of a view is copied once the loss has written over it.
        y = y.view(*input.shape[:-1], -1)
    return y if bias is None else y + bias


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `a @ b` for two matrices, by the same rule, where no gradient is taken."""
    if kernels := _kernels_for(a, b, b.shape[1]):
        return _product(kernels, a, b, out)
    if out is None and a.is_cpu and a.dtype == b.dtype and not torch.compiler.is_compiling():
        out = empty(a, len(a), b.shape[1])
    return a @ b if out is None else torch.mm(a, b, out=out)


def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> Tensor:
    """Write a product for each group of rows into `out`, by the same rule. The groups stop at `ends`.

    If `b` is a stack of matrices, the rows are those of `a` and `out`. If `out` is, they are those of `b`,
    and the columns of `a`. A matrix of `b` is cast only for its product.
    """
    is_outer = out.ndim == 3
    rows = len(b if is_outer else a)
    if rows >= _MIN_ROWS * len(ends) and (kernels := _kernels_for(a, b, b.shape[-1])):
        a, b = (x if 1 in x.stride()[-2:] else x.contiguous() for x in (a, b))
        groups = len(ends), is_outer, ends.int(), (out if is_outer else b).stride(0)
        matrices = (field for x in (a, b, out) for field in (x.data_ptr(), *x.stride()[-2:]))
        kernels("grouped_product", torch.get_num_threads(), *groups, *a.shape, b.shape[-1], *matrices)
        return out
    stops = ends.tolist()
    for group, own in enumerate(map(slice, [0, *stops], stops)):
        if is_outer:
            matmul(a[:, own], b[own], out=out[group])
        elif own.start < own.stop:
            matmul(a[own], b[group].to(a.dtype), out=out[own])
    return out


def _kernels_for(rows: Tensor, matrix: Tensor, outputs: int) -> Library | None:
    if torch.compiler.is_compiling() or not (rows.is_cpu and rows.dtype == matrix.dtype == torch.float32):
        return None
    return decoder_kernels(torch.float32) if _is_large(rows, outputs) and not _why_not() else None


def _product(kernels: Library, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    assert a.shape[1] == len(b)
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    c = empty(a, len(a), b.shape[1]) if out is None else out
    matrices = (field for x in (a, b, c) for field in (x.data_ptr(), *x.stride()))
    kernels("product", torch.get_num_threads(), *a.shape, b.shape[1], *matrices)
    return c


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Library, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels = kernels
        return _product(kernels, x, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, wants_x, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = _product(ctx.kernels, grad, weight) if wants_x else None
        return None, grad_x, _product(ctx.kernels, grad.T, x) if wants_weight else None


class _WithLinear(TorchFunctionMode):
    def __init__(self, linear: Callable[..., Tensor]) -> None:
        self.linear = linear

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.unflatten:
            func = torch.unflatten
        return (self.linear if func is F.linear else func)(*args, **(kwargs or {}))


def _why_not() -> str | None:
    if not fast_matmul_allowed():
        return f"{FAST_MATMUL_ENV} is off"
    capabilities = torch.cpu.get_capabilities()
    is_amd = capabilities.get("avx2") and "AMD" in capabilities.get("cpu_name", "")
    return None if is_amd else "others are faster only on AMD with AVX2 or AVX-512"


def has_own_products() -> bool:
    """Return whether a built-in model's large fp32 products go to our kernel, without building it."""
    return not _why_not() and cxx_compiler() is not None


def _has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_f"))


def describe_cpu_matmul() -> str:
    if reason := _why_not():
        return f"torch's default, since {reason}"
    return "AVX-512" if _has_avx512() else "AVX2, in built-in models"


def fast_cpu_matmul(*, built_in: bool = False) -> AbstractContextManager[object]:
    """Return the context for a forward pass whose linear layers are all fp32 on the CPU."""
    convolves = _has_avx512() and torch.backends.mkldnn.is_available()
    if _why_not() or not (built_in or convolves):
        return nullcontext()
    linear: Callable[..., Tensor] = _linear_as_convolution if convolves else F.linear
    return _WithLinear(partial(_linear_by_kernel, linear) if built_in else linear)
