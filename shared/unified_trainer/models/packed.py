"""The one format in which quantized matrices are kept, whatever file they came from.

A matrix [out, in] is an array of bytes [out, row_bytes], and stacked experts have one more axis in front. A
row holds all that its weights need, so rows can be looked up, reordered, joined and sharded as dense ones:

    codes     one for each weight, as a stream of bits, the lowest first
    scales    one for each group of consecutive weights
    biases    likewise, unless the format has a table

A weight is `code * scale + bias`, or `table[code] * scale`, always computed in fp32.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unified_trainer.utils.dtypes import numpy_dtype

BITS = (2, 3, 4, 5, 6, 8)
COLUMN_STEP, GROUP_STEP = 32, 16
"""A packed matrix's width, and the size of its groups, are multiples of these. Kernels rely on that."""
MXFP4_TABLE = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
"""The values of MXFP4's codes. The scales that go with them are always powers of two, in bfloat16."""
_CHUNK_WEIGHTS = 1 << 16
"""The number of weights that NumPy converts at a time. So few stay in the cache."""


@dataclass(frozen=True)
class PackedFormat:
    """How the rows of a quantized matrix are laid out and decoded."""

    bits: int
    group_size: int
    scale_dtype: str
    """The type of the scales and biases: float32, float16 or bfloat16."""
    table: tuple[float, ...] | None = None
    """The value of each code. None is the affine decoder."""

    def fits(self, columns: int) -> bool:
        """Return whether a matrix of this width can be kept in this format."""
        return not (columns % COLUMN_STEP or self.group_size % GROUP_STEP or columns % self.group_size)

    @property
    def scale_bytes(self) -> int:
        return 4 if self.scale_dtype == "float32" else 2

    @property
    def group_bytes(self) -> int:
        return self.group_size * self.bits // 8 + self.scale_bytes * (1 if self.table else 2)

    def packed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // self.group_size * self.group_bytes)

    def columns(self, row_bytes: int) -> int:
        return row_bytes // self.group_bytes * self.group_size

    def split(self, rows: Any) -> tuple[Any, Any, Any]:
        """Return the bytes of the codes, the scales and the biases, of any framework's rows."""
        groups = rows.shape[-1] // self.group_bytes
        scales = groups * self.group_size * self.bits // 8
        biases = scales + groups * self.scale_bytes
        return rows[..., :scales], rows[..., scales:biases], None if self.table else rows[..., biases:]

    def decode(self, xp: Any, codes: Any, scales: Any, biases: Any, look_up: Callable[[Any], Any]) -> Any:
        """Return the weights, given the codes' bytes and fp32 scales and biases, on any framework.

        `look_up` gives the table's values for an array of codes.
        """
        groups = unpack_codes(xp, codes, self.bits).reshape(*scales.shape, self.group_size)
        scales = scales[..., None]
        weights = look_up(groups) * scales if self.table else groups * scales + biases[..., None]
        return weights.reshape(*codes.shape[:-1], -1)


def unpack_codes(xp: Any, stream: Any, bits: int) -> Any:
    """Return a byte for each code of a stream of bits along the last axis."""
    if bits == 8:
        return stream
    run_bytes, places = _run(bits)
    runs, codes = stream.reshape(*stream.shape[:-1], -1, run_bytes), []
    for byte, shift in places:
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code = code | (runs[..., byte + 1] << (8 - shift))
        codes.append(code & ((1 << bits) - 1))
    return xp.stack(codes, -1).reshape(*stream.shape[:-1], -1)


def pack_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Undo `unpack_codes`."""
    run_bytes, places = _run(bits)
    codes = codes.reshape(*codes.shape[:-1], -1, len(places))
    runs = np.zeros((*codes.shape[:-1], run_bytes), np.uint8)
    for index, (byte, shift) in enumerate(places):
        runs[..., byte] |= codes[..., index] << shift
        if shift + bits > 8:
            runs[..., byte + 1] |= codes[..., index] >> (8 - shift)
    return runs.reshape(*runs.shape[:-2], -1)


def _run(bits: int) -> tuple[int, list[tuple[int, int]]]:
    """Return the fewest bytes that hold whole codes, and the byte and the bit at which each starts."""
    run_bytes = bits // (bits & -bits)
    return run_bytes, [divmod(start, 8) for start in range(0, 8 * run_bytes, bits)]


@dataclass(frozen=True)
class Packed:
    """A quantized matrix on the host."""

    format: PackedFormat
    rows: NDArray[np.uint8]

    @classmethod
    def of(cls, format: PackedFormat, stream: NDArray[Any], scales: NDArray[Any], biases: Any = None) -> Self:
        """Join the codes' stream, in words of any size, with the scales and biases, which must fit."""
        dtype = numpy_dtype(format.scale_dtype)
        factors = [scales] if format.table else [scales, biases]
        parts = [stream, *(factor.astype(dtype, copy=False) for factor in factors)]
        return cls(format, np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in parts], -1))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[:-1], self.format.columns(self.rows.shape[-1]))

    def parts(self) -> tuple[NDArray[np.uint8], NDArray[Any], Any]:
        """Return views of the codes' stream, the scales and any biases."""
        dtype, (stream, scales, biases) = numpy_dtype(self.format.scale_dtype), self.format.split(self.rows)
        return stream, scales.view(dtype), None if biases is None else biases.view(dtype)

    def decoded(self) -> NDArray[np.float32]:
        weights, table = np.empty(self.shape, np.float32), np.array(self.format.table or (), np.float32)
        rows, flat = self.rows.reshape(-1, self.rows.shape[-1]), weights.reshape(-1, weights.shape[-1])
        for chunk in row_chunks(flat):
            stream, *factors = Packed(self.format, np.ascontiguousarray(rows[chunk])).parts()
            scales, biases = (None if x is None else x.astype(np.float32) for x in factors)
            flat[chunk] = self.format.decode(np, stream, scales, biases, table.take)
        return weights

    def is_finite(self) -> bool:
        stream, *factors = self.parts()
        if not all(np.isfinite(factor).all() for factor in factors if factor is not None):
            return False
        undefined = np.flatnonzero(~np.isfinite(self.format.table or ())).tolist()
        return not any((unpack_codes(np, stream, self.format.bits) == code).any() for code in undefined)


def row_chunks(matrix: NDArray[Any]) -> Iterator[slice]:
    count = max(1, _CHUNK_WEIGHTS // matrix.shape[1])
    return (slice(start, start + count) for start in range(0, len(matrix), count))


def dense(tensor: NDArray[Any] | Packed) -> NDArray[Any]:
    return tensor.decoded() if isinstance(tensor, Packed) else tensor
