"""A matrix in the layout that a CPU's BLAS multiplies fastest with a few rows.

Before a product, OpenBLAS copies the matrix into a layout of its own, which costs more than a few rows do.
That copy is quickest from a transposed matrix of moderate width. With AVX-512, a small product needs none.
"""

import math

import mlx.core as mx

from unified_trainer_mlx.runtime import has_small_kernels

_WIDE_TILE, _NARROW_TILE = 1536, 32
"""The most outputs of a tile. A narrow one fills two of AVX-512's registers."""
_SMALL_PRODUCT = 100**3
"""The most multiplications of a small product."""
_SMALL_MATRIX = 1 << 15
"""A matrix of up to so many elements, such as a factor of LoRA, gains nothing from narrow tiles."""


class Tiles:
    """A copy of an fp32 matrix [out, in], as `array` [tiles, in, outputs of a tile]."""

    def __init__(self, matrix: mx.array) -> None:
        self._outputs, inputs = matrix.shape
        self.is_narrow = has_small_kernels() and matrix.size > _SMALL_MATRIX
        count = -(-self._outputs // (_NARROW_TILE if self.is_narrow else _WIDE_TILE))
        self.array = mx.contiguous(_in_groups(matrix, count).swapaxes(1, 2))
        self._most_rows = max(1, _SMALL_PRODUCT // (_NARROW_TILE * inputs)) if self.is_narrow else math.inf
        self._is_padded = self.array.size > matrix.size

    def multiply(self, x: mx.array) -> mx.array:
        """Return `x @ matrix.T`, in the dtype of `x`."""
        *leading, inputs = x.shape
        rows, flat = x.size // inputs, x.flatten(0, -2)
        if rows <= self._most_rows:
            y = flat @ self.array
        else:
            groups = _in_groups(flat, math.ceil(rows / self._most_rows))
            y = (groups @ self.array[:, None]).flatten(1, 2)[:, :rows]
        y = (y if rows == 1 else y.swapaxes(0, 1)).reshape(*leading, -1)
        return (y[..., : self._outputs] if self._is_padded else y).astype(x.dtype)


def _in_groups(rows: mx.array, count: int) -> mx.array:
    """Reshape [rows, width] to [count, rows of a group, width], with zeros after the last row."""
    if missing := -len(rows) % count:
        rows = mx.pad(rows, [(0, missing), (0, 0)])
    return mx.unflatten(rows, 0, (count, -1))
