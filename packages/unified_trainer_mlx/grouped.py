"""Products of rows that are sorted by expert, each with its expert's matrix."""

from typing import Any

import mlx.core as mx

from unified_trainer_mlx.frozen import upcast


def grouped_product(trains: bool, x: mx.array, matrices: mx.array, experts: mx.array) -> mx.array:
    """Return each row of [rows, in] times its expert's matrix, [out, in]. `experts` is in ascending order.

    Frozen matrices are cast in each pass, so that no wider copy outlives the layer.
    """
    if trains:
        return _product(x, matrices.astype(x.dtype).swapaxes(1, 2), experts)
    product: Any = mx.custom_function(lambda x: _product(x, upcast(matrices, x).swapaxes(1, 2), experts))
    product.vjp(lambda _x, grad, _y: _product(grad, upcast(matrices, grad), experts))
    return product(x)


def _product(x: mx.array, matrices: mx.array, experts: mx.array) -> mx.array:
    dtype = mx.float32 if mx.default_device() == mx.cpu else x.dtype  # A CPU has this product only in fp32.
    y = mx.gather_mm(
        x[:, None].astype(dtype), matrices.astype(dtype), rhs_indices=experts, sorted_indices=True
    )
    return y.squeeze(1).astype(x.dtype)
