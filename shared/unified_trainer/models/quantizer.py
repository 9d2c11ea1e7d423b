"""`model.quantization`: rounds a dense matrix to the affine format, with the codes that MLX would give it."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unified_trainer.models.packed import Packed, PackedFormat, pack_codes, row_chunks
from unified_trainer.schema.section import Section

_SMALLEST_STEP = 1e-7


class QuantizationConfig(Section):
    bits: Literal[4, 8] = 4
    """The bits of each weight."""
    group_size: Literal[32, 64, 128] = 64
    """So many consecutive weights share a scale and a bias. Smaller groups round less, but take more room."""

    def format_for(self, dtype: str) -> PackedFormat:
        """Return the format of a matrix that is stored in `dtype`, which its scales then have too."""
        return PackedFormat(self.bits, self.group_size, dtype if dtype.endswith("float16") else "float32")


def quantize(matrix: NDArray[Any], format: PackedFormat) -> Packed:
    flat = matrix.reshape(-1, matrix.shape[-1])
    rows = np.empty(format.packed_shape(flat.shape), np.uint8)
    with np.errstate(all="ignore"):  # What is not finite stays so, in the scales.
        for chunk in row_chunks(flat):
            rows[chunk] = _quantize_rows(flat[chunk].astype(np.float32, order="C"), format).rows
    return Packed(format, rows.reshape(format.packed_shape(matrix.shape)))


def _quantize_rows(rows: NDArray[np.float32], format: PackedFormat) -> Packed:
    """Give each group a grid that has both zero and its weight of the largest magnitude on it."""
    groups, top = rows.reshape(len(rows), -1, format.group_size), (1 << format.bits) - 1
    by_place = np.ascontiguousarray(np.moveaxis(groups, -1, 0))  # NumPy is slow to reduce a short last axis.
    low, high = by_place.min(0), by_place.max(0)
    starts_low = np.abs(low) > np.abs(high)
    step = np.maximum((high - low) / top, _SMALLEST_STEP)
    step, edge = np.where(starts_low, step, -step), np.where(starts_low, low, high)
    steps_to_zero = np.rint(edge / step)
    scales = np.where(steps_to_zero != 0, edge / steps_to_zero, step)
    biases = np.where(steps_to_zero != 0, edge, 0)
    groups -= biases[..., None]
    groups /= scales[..., None]
    codes = np.rint(rows, out=rows).clip(0, top, out=rows).astype(np.uint8)
    return Packed.of(format, pack_codes(codes, format.bits), scales, biases)
