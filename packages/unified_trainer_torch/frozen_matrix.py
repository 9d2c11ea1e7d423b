"""A matrix that is frozen in low precision or packed, and the products with it.

It is decoded a piece at a time for each product, forward and backward, so no wider copy outlives one.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from unified_trainer_torch.buffers import empty
from unified_trainer_torch.cpu_matmul import matmul
from unified_trainer_torch.device import compute_dtype
from unified_trainer_torch.kernels.unpack_operator import select_path, unpack
from unified_trainer_torch.kernels.unpack_paths import Packing, format_of, multiply_few

CPU_UPCAST_ELEMENTS = 1 << 20
"""The most weights that a CPU decodes at a time. So few stay in the cache."""
GPU_UPCAST_ELEMENTS = 1 << 26
_FEW_TOKENS = 16
"""The most tokens that a CPU multiplies by each packed row as soon as that row is decoded."""


class FrozenMatrix(NamedTuple):
    """A matrix that does not train, as it is held: dense in any dtype, or packed."""

    stored: Tensor
    """The weights as [out, in], or the rows of bytes. Stacked experts have one more axis in front."""
    packing: Packing | None = None

    @property
    def columns(self) -> int:
        width = self.stored.shape[-1]
        return format_of(self.packing).columns(width) if self.packing else width

    @property
    def piece_elements(self) -> int:
        """How many weights may be decoded at a time."""
        return CPU_UPCAST_ELEMENTS if self.stored.is_cpu else GPU_UPCAST_ELEMENTS

    def decoded(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if not self.packing:
            if self.stored.dtype == dtype or not self.stored.is_contiguous() or torch.compiler.is_compiling():
                return self.stored.to(dtype)
            return empty(self.stored, dtype=dtype).copy_(self.stored)
        if torch.compiler.is_compiling():
            return _opaque_decoded(*self).to(dtype)
        out = empty(self.stored, *self.stored.shape[:-1], self.columns, dtype=dtype)
        unpack(self.stored.flatten(0, -2), self.packing, out.flatten(0, -2))
        return out

    def rows(self, ids: Tensor) -> Tensor:
        """Return the rows with these numbers, in fp32."""
        return FrozenMatrix(F.embedding(ids, self.stored), self.packing).decoded()

    def squared_lengths(self) -> Tensor:
        """Return the sum of each row's squares, in fp32."""
        if self.packing:
            return _opaque_lengths(self.stored, self.packing).square()
        return torch.linalg.vector_norm(self.stored, dim=1, dtype=torch.float32).square()

    def is_one_piece(self, dtype: torch.dtype) -> bool:
        return self.stored.dtype == dtype or len(self.stored) * self.columns <= self.piece_elements

    def pieces(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yield the matrix in `dtype`, some rows at a time, each over those before."""
        stored, packing = self
        if self.is_one_piece(dtype):
            yield slice(None), self.decoded(dtype)
            return
        count = max(256, self.piece_elements // self.columns // 256 * 256)
        buffer = (
            empty(stored, count, self.columns, dtype=dtype)
            if stored.is_contiguous()
            else torch.empty_like(stored[:count], dtype=dtype)
        )
        for start in range(0, len(stored), count):
            rows, room = stored[start : start + count], buffer[: len(stored) - start]
            yield slice(start, start + count), unpack(rows, packing, room) if packing else room.copy_(rows)

    def times(self, x: Tensor, *, backward: bool = False) -> Tensor:
        """Return `x @ matrix.T` in the dtype of `x`, or `x @ matrix` for the backward pass."""
        stored, packing = self
        if torch.compiler.is_compiling() and stored.dtype != x.dtype:
            return _opaque_product(x, stored, packing, backward)
        if backward:
            return reduce(Tensor.add_, (matmul(x[:, own], rows) for own, rows in self.pieces(x.dtype)))
        is_small = len(x) <= _FEW_TOKENS and x.dtype == torch.float32
        if packing and is_small and select_path(x.device, packing) == "cpu":
            return multiply_few(x, stored, packing)
        if self.is_one_piece(x.dtype):
            return matmul(x, self.decoded(x.dtype).T)
        y = empty(x, len(x), len(stored))
        for own, rows in self.pieces(x.dtype):
            y[:, own] = matmul(x, rows.T)
        return y


# As operators, these hide the decoding from `torch.compile`. It cannot trace the kernels, and would merge the
# casts of both passes and keep the result.
@torch.library.custom_op("unified_trainer::frozen_product", mutates_args=())
def _opaque_product(x: Tensor, stored: Tensor, packing: str | None, backward: bool) -> Tensor:
    return FrozenMatrix(stored, packing).times(x, backward=backward)


@torch.library.custom_op("unified_trainer::decoded", mutates_args=())
def _opaque_decoded(stored: Tensor, packing: str) -> Tensor:
    return FrozenMatrix(stored, packing).decoded()


@torch.library.custom_op("unified_trainer::row_lengths", mutates_args=())
def _opaque_lengths(stored: Tensor, packing: str) -> Tensor:
    pieces = FrozenMatrix(stored, packing).pieces(torch.float32)
    return torch.cat([torch.linalg.vector_norm(rows, dim=1) for _, rows in pieces])


@_opaque_product.register_fake
def _(x: Tensor, stored: Tensor, packing: str | None, backward: bool) -> Tensor:
    return x.new_empty(x.shape[0], FrozenMatrix(stored, packing).columns if backward else stored.shape[0])


@_opaque_decoded.register_fake
def _(stored: Tensor, packing: str) -> Tensor:
    return stored.new_empty(*stored.shape[:-1], FrozenMatrix(stored, packing).columns, dtype=torch.float32)


_opaque_lengths.register_fake(lambda stored, packing: stored.new_empty(stored.shape[0], dtype=torch.float32))


def recomputable(result: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Mark a result as quick to compute again from tensors that the backward pass keeps anyway.

    An adapter that takes it as its input then does not keep it.
    """
    if result.requires_grad:
        vars(result)["recompute"] = function, [source.detach() for source in sources]
    return result


def frozen_product(x: Tensor, matrix: FrozenMatrix, *factors: Tensor, recompute: Any = None) -> Tensor:
    """Return `x @ matrix.T`, for [tokens, in] and [out, in]. Two factors A and B add `x @ A.T @ B.T`."""
    dtype = compute_dtype(x)
    down, up = [factor.to(dtype) for factor in factors] or (None, None)
    return _FrozenProduct.apply(x.to(dtype), *matrix, down, up, recompute)


class _FrozenProduct(torch.autograd.Function):
    """The product, to which the adapter's part is added in place to save a pass over the result."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, stored: Tensor, packing: Any, down: Any, up: Any, recompute: Any
    ) -> Tensor:
        y, ctx.packing = FrozenMatrix(stored, packing).times(x), packing
        if down is None:
            ctx.save_for_backward(stored)
            return y
        ctx.recompute, sources = recompute or (None, [x])
        low = x @ down.T
        ctx.save_for_backward(stored, low, down, up, *sources)
        # Compiled by torch 2.11, a Function whose result was changed in place gets a gradient of zero.
        return y.addmm(low, up.T) if torch.compiler.is_compiling() else y.addmm_(low, up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stored, *adapter = ctx.saved_tensors
        matrix = FrozenMatrix(stored, ctx.packing)
        grad_x = matrix.times(grad, backward=True) if ctx.needs_input_grad[0] else None
        if not adapter:
            return grad_x, None, None, None, None, None
        low, down, up, *sources = adapter
        x = ctx.recompute(*sources).flatten(0, -2).to(grad.dtype) if ctx.recompute else sources[0]
        grad_low = grad @ up
        grad_x = None if grad_x is None else grad_x.addmm_(grad_low, down)
        return grad_x, None, None, grad_low.T @ x, (low.T @ grad).T, None
