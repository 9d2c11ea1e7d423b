"""Packed matrices. A layer holds their codes, scales and biases apart, as MLX's own products want them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from unified_trainer.engine.protocol import Array
from unified_trainer.models.packed import MXFP4_TABLE, Packed, PackedFormat
from unified_trainer.utils.dtypes import numpy_dtype

_MXFP4 = PackedFormat(4, 32, "bfloat16", MXFP4_TABLE)
"""The format whose scales are powers of two, of which MLX keeps only the exponents."""
_MANTISSA_BITS = {"bfloat16": 7, "float32": 23}
PARTS = ("weight", "scales", "biases")


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix [out, in], or a stack of them. Like an array, it has a shape and can be indexed by rows."""

    format: PackedFormat
    parts: list[mx.array]

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, words = self.parts[0].shape
        return (*rows, 32 * words // self.format.bits)

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, rows: Any) -> "PackedMatrix":
        return PackedMatrix(self.format, [part[rows] for part in self.parts])

    def after(self, earlier: mx.array) -> "PackedMatrix":
        return PackedMatrix(self.format, list(mx.depends(self.parts, earlier)))

    @property
    def own_options(self) -> dict[str, Any] | None:
        """The arguments of MLX's quantized products, or None if they lack the format."""
        format = self.format
        if format != _MXFP4 and (format.table or format.group_size not in (32, 64, 128)):
            return None
        mode = "mxfp4" if format.table else "affine"
        return {"group_size": format.group_size, "bits": format.bits, "mode": mode}

    def astype(self, dtype: mx.Dtype) -> mx.array:
        """Decode the weights in fp32, and return them in `dtype`."""
        format, (codes, scales, *biases) = self.format, self.parts
        if format == _MXFP4:
            scales = (scales.astype(mx.uint32) << _MANTISSA_BITS["float32"]).view(mx.float32)
        codes = codes.view(mx.uint8)
        if format.bits == 4:  # On a CPU, this is twice as fast as `mx.dequantize`.
            pairs = codes.astype(mx.uint16)
            codes, format = ((pairs | (pairs << 4)) & 0x0F0F).view(mx.uint8), replace(format, bits=8)
        offsets = biases[0].astype(mx.float32) if biases else None
        return format.decode(mx, codes, scales.astype(mx.float32), offsets, self._look_up).astype(dtype)

    def _look_up(self, codes: mx.array) -> mx.array:
        """Index the table, in the way that is ten times as fast as `table[codes]` on a CPU."""
        table = mx.array(self.format.table or (), mx.float32)
        return mx.take_along_axis(table[None], codes.flatten(0, -3).flatten(1), 1).reshape(codes.shape)


Matrix = mx.array | PackedMatrix


def matrix_of(layer: nn.Module) -> Matrix:
    if (format := vars(layer).get("format")) is None:
        return layer.weight
    return PackedMatrix(format, [layer[part] for part in PARTS if part in layer])


def pack_layer(layer: nn.Module, format: PackedFormat) -> None:
    """Give a layer room for its packed matrix, in place of the dense one."""
    *rows, columns = layer.weight.shape
    vars(layer)["format"] = format
    layer.weight = mx.zeros((*rows, columns * format.bits // 32), mx.uint32)
    for part in ["scales"] if format.table else ["scales", "biases"]:
        dtype = mx.uint8 if format == _MXFP4 else getattr(mx, format.scale_dtype)
        layer[part] = mx.zeros((*rows, columns // format.group_size), dtype)
        layer.freeze(recurse=False, keys=part)


def native_parts(packed: Packed) -> Iterator[tuple[str, Array]]:
    """Yield the arrays of a layer that holds this matrix."""
    stream, scales, biases = packed.parts()
    if packed.format == _MXFP4:
        scales = (scales.view(np.uint16) >> _MANTISSA_BITS["bfloat16"]).astype(np.uint8)
    yield "weight", np.ascontiguousarray(stream).view(np.uint32)
    yield "scales", np.ascontiguousarray(scales)
    if biases is not None:
        yield "biases", np.ascontiguousarray(biases)


def from_native_parts(format: PackedFormat, words: Array, scales: Array, biases: Any = None) -> Packed:
    if format == _MXFP4:
        scales = (scales.astype(np.uint16) << _MANTISSA_BITS["bfloat16"]).view(numpy_dtype("bfloat16"))
    return Packed.of(format, words, scales, biases)
