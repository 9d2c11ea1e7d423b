"""Decodes packed matrices on a GPU. `unified_trainer.models.packed` defines their rows.

A row may start at any byte, so the scales are read a byte at a time too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unified_trainer.models.packed import PackedFormat

TILE = {"ROWS": 8, "COLUMNS": 256}
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
"""Without fused multiply-adds, each weight is rounded just as NumPy rounds it."""
_RUN = tl.constexpr(16)
"""So many consecutive weights have one scale, in any format."""


@triton.jit
def _factors(at: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the scales or biases that start at these bytes, in fp32."""
    bits = tl.load(at, inside, 0).to(tl.uint32) | tl.load(at + 1, inside, 0).to(tl.uint32) << 8
    if DTYPE == "float32":
        bits |= (
            tl.load(at + 2, inside, 0).to(tl.uint32) << 16 | tl.load(at + 3, inside, 0).to(tl.uint32) << 24
        )
    elif DTYPE == "bfloat16":
        bits <<= 16
    else:
        bits = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32).to(tl.uint32, bitcast=True)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decoded_tile(
    packed: tl.tensor, table: tl.tensor, top: int, left: int, count: int, columns: int, row_bytes: int,
    BITS: tl.constexpr, GROUP: tl.constexpr, DTYPE: tl.constexpr, HAS_TABLE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a tile in fp32, with zeros past the matrix. It is decoded as [rows, runs, weights of a run]."""
    row = (top + tl.arange(0, ROWS))[:, None, None]
    first = (left + tl.arange(0, COLUMNS // _RUN) * _RUN)[None, :, None]
    column = first + tl.arange(0, _RUN)[None, None, :]
    start, inside = packed + row * row_bytes, (row < count) & (first < columns)
    word = tl.load(start + column * BITS // 8, inside, 0).to(tl.int32)
    if 8 % BITS != 0:  # A code may end in the next byte. After a row's last, that is one of its scales'.
        word |= tl.load(start + column * BITS // 8 + 1, inside, 0).to(tl.int32) << 8
    codes = word >> column * BITS % 8 & (1 << BITS) - 1
    size = 4 if DTYPE == "float32" else 2
    scales = start + columns // 8 * BITS + first // GROUP * size
    if HAS_TABLE:
        weights = tl.load(table + codes) * _factors(scales, inside, DTYPE)
    else:
        biases = _factors(scales + columns // GROUP * size, inside, DTYPE)
        weights = codes.to(tl.float32) * _factors(scales, inside, DTYPE) + biases
    return tl.reshape(weights, (ROWS, COLUMNS))


@triton.jit(do_not_specialize=["count"])
def unpack(
    packed: tl.tensor, table: tl.tensor, out: tl.tensor, count: int, columns: int, row_bytes: int,
    BITS: tl.constexpr, GROUP: tl.constexpr, DTYPE: tl.constexpr, HAS_TABLE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    top, left = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1) * COLUMNS
    weights = decoded_tile(
        packed, table, top, left, count, columns, row_bytes, BITS, GROUP, DTYPE, HAS_TABLE, ROWS, COLUMNS
    )
    row, column = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, COLUMNS))[None, :]
    tl.store(out + row * columns + column, weights, (row < count) & (column < columns))


def constants(format: PackedFormat, tile: dict[str, int] = TILE) -> dict[str, object]:
    decoder = {"DTYPE": format.scale_dtype, "HAS_TABLE": format.table is not None}
    return {"BITS": format.bits, "GROUP": format.group_size, **decoder, **tile}


def call(rows: Tensor, format: PackedFormat, table: Tensor, out: Tensor) -> None:
    grid = triton.cdiv(len(out), TILE["ROWS"]), triton.cdiv(out.shape[1], TILE["COLUMNS"])
    with torch.cuda.device(rows.device if rows.is_cuda else -1):
        unpack[grid](rows, table, out, *out.shape, rows.shape[1], **constants(format), **OPTIONS)
