"""Products with a matrix that is frozen in low precision, or packed."""

import math
from typing import Any

import mlx.core as mx

from unified_trainer_mlx.packed import Matrix, PackedMatrix

PIECE_ELEMENTS = 1 << 23
"""A product casts a larger matrix some rows at a time, since MLX runs ahead and holds several casts."""
MAX_KEPT_ELEMENTS = 1 << 28
"""A head of up to 1 GiB in fp32 is cast once for all chunks of the loss."""


def upcast(matrix: Matrix, after: mx.array) -> mx.array:
    """Cast a matrix to the dtype of `after`, once that exists. MLX would keep one copy for both passes."""
    if isinstance(matrix, PackedMatrix):
        return matrix.after(after).astype(after.dtype)
    if matrix.dtype == after.dtype:
        return matrix
    waiting: Any = mx.depends(matrix, after)
    return waiting.astype(after.dtype)


def own_product_options(matrix: Matrix, rows: int) -> dict[str, Any] | None:
    """Return the arguments of MLX's quantized product, if that is the faster way for rows of each matrix.

    On a CPU it decodes the matrix again for every row.
    """
    is_faster = rows <= 1 or mx.default_device() != mx.cpu
    return matrix.own_options if isinstance(matrix, PackedMatrix) and is_faster else None


def for_many_products(matrix: Matrix, x: mx.array) -> Matrix:
    """Return the matrix cast to the dtype of `x`, unless products do better without that, or it is large."""
    is_large = math.prod(matrix.shape) > MAX_KEPT_ELEMENTS
    return matrix if is_large or own_product_options(matrix, len(x)) else upcast(matrix, x)


def product(x: mx.array, matrix: Matrix, *, backward: bool = False) -> mx.array:
    """Return `x @ matrix.T` in the dtype of `x`, or `x @ matrix` for the backward pass."""
    if isinstance(matrix, PackedMatrix) and (options := own_product_options(matrix, x.size // x.shape[-1])):
        parts: Any = matrix.after(x).parts  # It casts the scales.
        options = options | {"transpose": not backward}
        return mx.quantized_matmul(x, *parts, **options).astype(x.dtype)
    if math.prod(matrix.shape) <= PIECE_ELEMENTS or _needs_no_cast(matrix, x):
        return x @ upcast(matrix, x) if backward else x @ upcast(matrix, x).T
    count, results = max(1, PIECE_ELEMENTS // matrix.shape[1]), list[mx.array]()
    for start in range(0, len(matrix), count):
        rows = slice(start, start + count)
        piece = upcast(matrix[rows], results[-1] if results else x)
        if backward:  # Only the running sum is kept.
            results = [sum(results, (x[..., rows] @ piece).astype(mx.float32))]
        else:
            results.append(x @ piece.T)
    return mx.concatenate(results, -1).astype(x.dtype)


def frozen_product(x: mx.array, matrix: Matrix) -> mx.array:
    """Return `x @ matrix.T`, casting the matrix in each pass so that no fp32 copy outlives the layer."""
    if _needs_no_cast(matrix, x):
        return product(x, matrix)
    both_ways: Any = mx.custom_function(lambda x: product(x, matrix))
    both_ways.vjp(lambda _x, grad, _y: product(grad, matrix, backward=True))
    return both_ways(x)


def _needs_no_cast(matrix: Matrix, x: mx.array) -> bool:
    return isinstance(matrix, mx.array) and matrix.dtype == x.dtype
