"""Products of rows that are sorted by expert, each with its expert's matrix. No other matrix is touched."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from unified_trainer_torch.buffers import empty
from unified_trainer_torch.cpu_matmul import grouped_matmul
from unified_trainer_torch.device import compute_dtype
from unified_trainer_torch.frozen_matrix import FrozenMatrix
from unified_trainer_torch.kernels.unpack_paths import Packing


class Groups(NamedTuple):
    experts: Tensor
    """Each row's expert, in ascending order."""
    ends: Tensor
    """The number of rows up to each expert's last, as int32."""


class StackedLinear(nn.Module):
    """A linear layer for each expert, with the matrices as [experts, out, in]."""

    def __init__(self, count: int, inputs: int, outputs: int, bias: bool = False, device: Any = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, outputs, inputs, device=device))
        self.bias = nn.Parameter(torch.empty(count, outputs, device=device)) if bias else None

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        return grouped_linear(x, groups, self.weight, self.bias)


def grouped_linear(
    x: Tensor, groups: Groups, matrices: Tensor, bias: Tensor | None, packing: Packing | None = None
) -> Tensor:
    """Return each row of [rows, in] times its expert's matrix, which is decoded only for that product."""
    y = _GroupedProduct.apply(x.to(compute_dtype(x)), matrices, groups.ends, packing)
    return y if bias is None else y + F.embedding(groups.experts, bias).to(y.dtype)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, ends: Tensor, packing: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, matrices, ends)
        ctx.packing = packing
        return (
            _packed_product(x, matrices, ends, packing, False) if packing else _product(x, matrices.mT, ends)
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrices, ends), grad = ctx.saved_tensors, grad.contiguous()
        if ctx.packing:
            return _packed_product(grad, matrices, ends, ctx.packing, True), None, None, None
        grad_x = _product(grad, matrices, ends) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else _outer(grad, x, ends).to(matrices.dtype), None, None


def has_kernel(x: Tensor, *sizes: int) -> bool:
    """Return whether torch's `grouped_mm` takes a product. The loop in its place makes a GPU's host wait."""
    is_aligned = all(size % 8 == 0 for size in sizes)
    return (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and is_aligned
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
    )


# As operators, these hide their loops from `torch.compile`, to which the groups' sizes are unknown.
@torch.library.custom_op("unified_trainer::grouped_product", mutates_args=())
def _product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if has_kernel(x, *matrices.shape[1:]):
        return F.grouped_mm(x.contiguous(), matrices.to(x.dtype), offs=ends)
    return grouped_matmul(x, matrices, ends, empty(x, len(x), matrices.shape[2]))


@torch.library.custom_op("unified_trainer::grouped_outer", mutates_args=())
def _outer(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    if has_kernel(x, grad.shape[1], x.shape[1]):
        return F.grouped_mm(grad.T, x.contiguous(), offs=ends)
    return grouped_matmul(grad.T, x, ends, empty(x, len(ends), grad.shape[1], x.shape[1]))


@torch.library.custom_op("unified_trainer::grouped_packed_product", mutates_args=())
def _packed_product(x: Tensor, stored: Tensor, ends: Tensor, packing: str, backward: bool) -> Tensor:
    """Decode only experts that have rows: one at a time, or for `grouped_mm` as many as make a piece."""
    y, stack = _empty_product(x, stored, ends, packing, backward), FrozenMatrix(stored, packing)
    shape, bounds = (stored.shape[1], stack.columns), [0, *ends.tolist()]
    count = max(1, stack.piece_elements // math.prod(shape)) if has_kernel(x, *shape) else 1
    for first in range(0, len(stored), count):
        experts, own = (
            slice(first, first + count),
            slice(bounds[first], bounds[min(first + count, len(stored))]),
        )
        if own.start == own.stop:
            continue
        if count == 1:
            y[own] = FrozenMatrix(stored[first], packing).times(x[own], backward=backward)
        else:
            matrices = FrozenMatrix(stored[experts], packing).decoded(x.dtype)
            y[own] = _product(x[own], matrices if backward else matrices.mT, ends[experts] - own.start)
    return y


@_packed_product.register_fake
def _empty_product(x: Tensor, stored: Tensor, ends: Tensor, packing: str, backward: bool) -> Tensor:
    return x.new_empty(x.shape[0], FrozenMatrix(stored, packing).columns if backward else stored.shape[1])


_product.register_fake(lambda x, matrices, ends: x.new_empty(x.shape[0], matrices.shape[2]))
_outer.register_fake(lambda grad, x, ends: x.new_empty(ends.shape[0], grad.shape[1], x.shape[1]))
