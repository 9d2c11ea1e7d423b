"""Products with a matrix that is frozen in a narrow type."""

from typing import Any

import mlx.core as mx


def upcast(matrix: mx.array, after: mx.array) -> mx.array:
    """In the type of `after`, and not before that exists. MLX would keep one copy for both passes."""
    if matrix.dtype == after.dtype:
        return matrix
    waiting: Any = mx.depends(matrix, after)
    return waiting.astype(after.dtype)


def frozen_product(x: mx.array, matrix: mx.array) -> mx.array:
    """`x @ matrix.T`. The matrix is widened for each pass, so no wide copy of the base outlives a layer."""
    if matrix.dtype == x.dtype:
        return x @ matrix.T
    product: Any = mx.custom_function(lambda x: x @ upcast(matrix, x).T)
    product.vjp(lambda _x, grad, _y: grad @ upcast(matrix, grad))
    return product(x)
