"""Products with a matrix that is frozen in low precision."""

from typing import Any

import mlx.core as mx


def upcast(matrix: mx.array, after: mx.array) -> mx.array:
    """Cast a matrix to the dtype of `after`, once that exists. MLX would keep one copy for both passes."""
    if matrix.dtype == after.dtype:
        return matrix
    waiting: Any = mx.depends(matrix, after)
    return waiting.astype(after.dtype)


def frozen_product(x: mx.array, matrix: mx.array) -> mx.array:
    """Return `x @ matrix.T`, casting the matrix in each pass so that no fp32 copy outlives the layer."""
    if matrix.dtype == x.dtype:
        return x @ matrix.T
    product: Any = mx.custom_function(lambda x: x @ upcast(matrix, x).T)
    product.vjp(lambda _x, grad, _y: grad @ upcast(matrix, grad))
    return product(x)
