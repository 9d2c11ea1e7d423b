"""Products of rows that are sorted by expert, each with its expert's matrix.

On a CPU, `gather_mm` reads a whole matrix for each row, so there it is given tiles of one expert's rows.
"""

from typing import Any

import mlx.core as mx

from unified_trainer_mlx.frozen import own_product_options, upcast
from unified_trainer_mlx.packed import Matrix, PackedMatrix

_MIN_TILE, _MAX_TILE = 4, 128
_TILES_OF_AN_EXPERT = 4
"""The mean number of tiles that an expert's rows fill. Each expert adds up to one tile of padding."""


def grouped_product(x: mx.array, matrices: mx.array, experts: mx.array) -> mx.array:
    """Return each row of [rows, in] times its expert's matrix, [out, in]. `experts` is in ascending order."""
    if mx.default_device() != mx.cpu:
        return _product(x, matrices.astype(x.dtype).swapaxes(1, 2), experts)
    return _trained_on_cpu(x, matrices.astype(x.dtype), experts)


def frozen_grouped_product(x: mx.array, matrices: Matrix, experts: mx.array) -> mx.array:
    """Return a `grouped_product` whose matrices are cast in each pass, so that no wider copy outlives it."""
    product: Any = mx.custom_function(lambda x: _frozen_product(x, matrices, experts, backward=False))
    product.vjp(lambda _x, grad, _y: _frozen_product(grad, matrices, experts, backward=True))
    return product(x)


def _frozen_product(x: mx.array, matrices: Matrix, experts: mx.array, *, backward: bool) -> mx.array:
    rows_each = -(-len(x) // len(matrices))
    if isinstance(matrices, PackedMatrix) and (options := own_product_options(matrices, rows_each)):
        parts: Any = matrices.after(x).parts
        options |= {"rhs_indices": experts, "transpose": not backward, "sorted_indices": True}
        return mx.gather_qmm(x[:, None], *parts, **options).squeeze(1).astype(x.dtype)
    wanted = mx.float32 if mx.default_device() == mx.cpu else x.dtype
    is_ready = isinstance(matrices, mx.array) and matrices.dtype == wanted == x.dtype
    if len(x) < len(matrices) and not is_ready:  # Most experts are idle, and need no cast.
        waiting: Any = matrices.after(x) if isinstance(matrices, PackedMatrix) else mx.depends(matrices, x)
        matrices, experts = waiting[experts], mx.arange(len(x))
    cast = upcast(matrices, x)
    return _product(x, cast if backward else cast.swapaxes(1, 2), experts)


def _trained_on_cpu(x: mx.array, matrices: mx.array, experts: mx.array) -> mx.array:
    """Multiply with gradients of our own, since MLX's would make a whole matrix for each tile."""
    product: Any = mx.custom_function(lambda x, matrices: _product(x, matrices.swapaxes(1, 2), experts))

    @product.vjp
    def _(inputs: tuple[mx.array, mx.array], grad: mx.array, _y: mx.array) -> tuple[mx.array, mx.array]:
        x, matrices = inputs
        spans = mx.stack(list(_spans(experts, len(matrices))), 1).astype(mx.uint32)
        sums = mx.segmented_mm(grad.astype(mx.float32).T, x.astype(mx.float32), spans)
        return _product(grad, matrices, experts), sums.astype(matrices.dtype)

    return product(x, matrices)


def _product(x: mx.array, matrices: mx.array, experts: mx.array) -> mx.array:
    if mx.default_device() != mx.cpu:
        return _by_rows(x, matrices, experts)
    size = min(_MAX_TILE, len(x) // (_TILES_OF_AN_EXPERT * len(matrices)))
    factors = x.astype(mx.float32), matrices.astype(mx.float32)  # A CPU has this product only in fp32.
    y = _by_rows(*factors, experts) if size < _MIN_TILE else _by_tiles(*factors, experts, size)
    return y.astype(x.dtype)


def _by_rows(x: mx.array, matrices: mx.array, experts: mx.array) -> mx.array:
    return mx.gather_mm(x[:, None], matrices, rhs_indices=experts, sorted_indices=True).squeeze(1)


def _by_tiles(x: mx.array, matrices: mx.array, experts: mx.array, size: int) -> mx.array:
    """Multiply tiles of `size` rows. An expert's last is filled with other rows, whose results are unused."""
    starts, ends = _spans(experts, len(matrices))
    counts, tiles = (ends - starts + size - 1) // size, mx.arange(len(x) // size + len(matrices))[:, None]
    expert_of_tile = (counts.cumsum()[:-1] <= tiles).sum(1)
    shifts = counts.cumsum(inclusive=False) * size - starts  # From a row to its place among the tiles
    rows = mx.minimum(tiles * size + mx.arange(size) - shifts[expert_of_tile][:, None], len(x) - 1)
    y = mx.gather_mm(x[rows], matrices, rhs_indices=expert_of_tile)
    return y.flatten(0, 1)[mx.arange(len(x)) + shifts[experts]]


def _spans(experts: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """Return each expert's first row, and the row after its last."""
    borders = (experts < mx.arange(count + 1)[:, None]).sum(1)
    return borders[:-1], borders[1:]
