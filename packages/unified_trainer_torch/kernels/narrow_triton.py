"""Multiplies a few tokens by a matrix on a GPU, and widens or decodes each tile of it on the chip.

One program sums the whole of each output in fp32 and in a fixed order, so equal calls give equal bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unified_trainer.models.packed import PackedFormat
from unified_trainer_torch.kernels import unpack_triton
from unified_trainer_torch.kernels.unpack_paths import Packing, format_of, table_of
from unified_trainer_torch.kernels.unpack_triton import decoded_tile

TILES = {
    4: {"TOKENS": 1, "ROWS": 8, "COLUMNS": 256},
    16: {"TOKENS": 16, "ROWS": 32, "COLUMNS": 64},
    64: {"TOKENS": 64, "ROWS": 32, "COLUMNS": 32},
}
"""By the most tokens that each is for. Few rows in a tile make enough programs without splitting a sum."""
OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}
_DENSE = PackedFormat(0, 0, "")


@triton.jit(do_not_specialize=["tokens", "count"])
def product(
    x: tl.tensor, stored: tl.tensor, table: tl.tensor, y: tl.tensor,
    tokens: int, count: int, columns: int, width: int,
    BITS: tl.constexpr, GROUP: tl.constexpr, DTYPE: tl.constexpr, HAS_TABLE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of `x @ matrix.T`. A stored row has `width` elements, and `BITS` is 0 if it is dense."""
    blocks = tl.cdiv(tokens, TOKENS)  # Neighbouring programs read the same rows, which the cache then holds.
    token = (tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS))[:, None]
    top = (tl.program_id(0) // blocks).to(tl.int64) * ROWS
    row = (top + tl.arange(0, ROWS))[:, None]
    sums = tl.zeros((ROWS, COLUMNS if TOKENS == 1 else TOKENS), tl.float32)
    for left in range(0, columns, COLUMNS):
        column = (left + tl.arange(0, COLUMNS))[None, :]
        if BITS:
            weights = decoded_tile(
                stored, table, top, left, count, columns, width, BITS, GROUP, DTYPE, HAS_TABLE, ROWS, COLUMNS
            )
        else:
            weights = tl.load(stored + row * width + column, (row < count) & (column < columns), 0)
        weights = weights.to(tl.float32).to(x.dtype.element_ty)
        inputs = tl.load(x + token * columns + column, (token < tokens) & (column < columns), 0)
        if TOKENS == 1:
            sums += weights.to(tl.float32) * inputs.to(tl.float32)
        else:
            sums = tl.dot(weights, inputs.T, sums, input_precision="ieee")
    if TOKENS == 1:
        sums = tl.sum(sums, 1, keep_dims=True)
    tl.store(y + token.T * count + row, sums, (token < tokens).T & (row < count))


def constants(packing: Packing | None, tile: dict[str, int]) -> dict[str, object]:
    return unpack_triton.constants(format_of(packing) if packing else _DENSE, tile)


def call(x: Tensor, stored: Tensor, packing: Packing | None, y: Tensor) -> None:
    tile = next(tile for most, tile in TILES.items() if len(x) <= most)
    programs = triton.cdiv(len(x), tile["TOKENS"]) * triton.cdiv(len(stored), tile["ROWS"])
    table, sizes = table_of(packing, x.device) if packing else None, (*y.shape, x.shape[1], stored.shape[1])
    with torch.cuda.device(x.device if x.is_cuda else -1):
        product[(programs,)](x, stored, table, y, *sizes, **constants(packing, tile), **OPTIONS)
