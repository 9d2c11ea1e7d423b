"""Faster fp32 products on AMD CPUs, where torch's default, MKL, is slower and does not use AVX-512.

Within `fast_cpu_matmul()`, a large `F.linear` takes another path, forward and backward, and modules stay as
they are. A built-in model uses `product_cpu.cpp`, which is faster for a weight's gradient and keeps
no program for each shape. Its layers that share an input call that once, through `linears`. In a user's
model, with AVX-512, the product becomes a 1 x 1 convolution, which torch hands to oneDNN and every transform
understands. The choice follows a rule, never a timing, so that a resumed run rounds as an unbroken one does.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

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


def linears(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Return what each layer makes of one input. Where our kernel takes them all, they share one call.

    Any function mode sees this as one call, and not what the layers do.
    """
    if not torch.compiler.is_compiling() and has_torch_function((x,)):
        return handle_torch_function(linears, (x,), x, *layers)
    return [layer(x) for layer in layers]


def _is_plain(layer: nn.Module) -> bool:
    """Return whether calling this layer does no more than `F.linear`."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    is_hooked = any(hooks) or nn.modules.module._has_any_global_hook()
    return type(layer) is nn.Linear and "forward" not in vars(layer) and not is_hooked


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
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
        a, b = _by_rows_or_columns(a), _by_rows_or_columns(b)
        groups = len(ends), is_outer, ends.int(), (out if is_outer else b).stride(0)
        kernels("grouped_product", torch.get_num_threads(), *groups, *_Product(a, b, out).fields())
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


class _Product(NamedTuple):
    """`c = a @ b`, or `c += a @ b`. Each matrix lies by rows or by columns, and `c` by rows."""

    a: Tensor
    b: Tensor
    c: Tensor
    adds: bool = False

    def fields(self) -> list[int]:
        """Return the fields of the kernel's struct."""
        matrices = (field for x in self[:3] for field in (x.data_ptr(), *x.stride()[-2:]))
        return [*self.a.shape, self.b.shape[-1], self.adds, *matrices]


def _by_rows_or_columns(x: Tensor) -> Tensor:
    return x if 1 in x.stride()[-2:] else x.contiguous()


def _multiply(kernels: Library, products: Sequence[_Product]) -> None:
    assert all(a.shape[1] == len(b) for a, b, _, _ in products)
    fields = (field for product in products for field in product.fields())
    kernels("products", torch.get_num_threads(), len(products), *fields)


def _product(kernels: Library, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    c = empty(a, len(a), b.shape[1]) if out is None else out
    _multiply(kernels, [_Product(_by_rows_or_columns(a), _by_rows_or_columns(b), c)])
    return c


def _rows(x: Tensor) -> Tensor:
    """Return x as a matrix that the kernel can read. That of a contiguous x is a view, and may be written."""
    return _by_rows_or_columns(x.flatten(0, -2))


class _Linears(torch.autograd.Function):
    """An input's product with each of several weights. The kernel itself adds up the input's gradients."""

    @staticmethod
    def forward(ctx: Any, kernels: Library, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        ctx.kernels, rows = kernels, _rows(x)
        outputs = tuple(empty(x, *x.shape[:-1], weight.shape[0]) for weight in weights)
        pairs = zip(weights, outputs, strict=True)
        _multiply(kernels, [_Product(rows, _rows(weight).T, _rows(y)) for weight, y in pairs])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_x, *grad_weights = (
            empty(grads[0], *own.shape) if wanted else None
            for own, wanted in zip((x, *weights), ctx.needs_input_grad[1:], strict=True)
        )
        rows, products = _rows(x), []
        for index, grad in enumerate(map(_rows, grads)):
            if grad_x is not None:
                products.append(_Product(grad, _rows(weights[index]), _rows(grad_x), adds=index > 0))
            if (grad_weight := grad_weights[index]) is not None:
                products.append(_Product(grad.T, rows, grad_weight))
        _multiply(ctx.kernels, products)
        return None, grad_x, *grad_weights


class _FastLinears(TorchFunctionMode):
    def __init__(self, *, built_in: bool, convolves: bool) -> None:
        self.built_in = built_in
        self.otherwise: Callable[..., Tensor] = _linear_as_convolution if convolves else F.linear

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            func = self.linear
        elif func is linears:
            func = self.linears
        elif func is Tensor.unflatten:
            func = torch.unflatten
        return func(*args, **(kwargs or {}))

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if kernels := self.built_in and _kernels_for(input, weight, len(weight)):
            return _biased(_Linears.apply(kernels, input, weight)[0], bias)
        return self.otherwise(input, weight, bias)

    def linears(self, x: Tensor, *layers: Any) -> Sequence[Tensor]:
        if self.built_in and all(_is_plain(layer) and layer.weight.dtype == x.dtype for layer in layers):
            weights = [layer.weight for layer in layers]
            if kernels := _kernels_for(x, weights[0], sum(map(len, weights))):
                outputs = _Linears.apply(kernels, x, *weights)
                return [_biased(y, layer.bias) for y, layer in zip(outputs, layers, strict=True)]
        with self:  # torch leaves a mode while it handles a call.
            return [layer(x) for layer in layers]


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
    return _FastLinears(built_in=built_in, convolves=convolves)
