"""The implementations of unpacking: torch's own operators, and the kernels for CPUs and GPUs.

Each decodes contiguous rows of bytes into a contiguous matrix, to the same bits.
"""

import dataclasses
import functools
import json
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from unified_trainer.kernels.build import SOURCES
from unified_trainer.models.packed import Packed, PackedFormat, pack_codes
from unified_trainer_torch.kernels.native import Argument, Library, cpu_library, vector_flags

Packing = str
"""A `PackedFormat` as text, which a registered operator can take."""

CPU_SOURCE, CPU_FLAGS = SOURCES / "unpack_cpu.cpp", ("-ffp-contract=off",)
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
"""In the order in which the C++ kernel numbers them."""
_REFERENCE_WEIGHTS = 1 << 22
"""torch's operators decode so many at a time, since each makes an array of that size."""


def packing_of(format: PackedFormat) -> Packing:
    return json.dumps(dataclasses.astuple(format))


@functools.cache
def format_of(packing: Packing) -> PackedFormat:
    bits, group_size, scale_dtype, table = json.loads(packing)
    return PackedFormat(bits, group_size, scale_dtype, table and tuple(table))


@functools.cache
def table_of(packing: Packing, device: torch.device) -> Tensor:
    """Return a format's table, filled up with zeros to an entry for each byte."""
    values = format_of(packing).table or ()
    return torch.tensor([*values, *[0] * (256 - len(values))], dtype=torch.float32, device=device)


def reference(rows: Tensor, packing: Packing, out: Tensor) -> None:
    format, table = format_of(packing), table_of(packing, rows.device)
    dtype, count = getattr(torch, format.scale_dtype), _REFERENCE_WEIGHTS // out.shape[1] + 1

    def widened(factors: Tensor) -> Tensor:
        aligned = factors.flatten().clone()  # A row may start at any byte.
        return aligned.view(dtype).view(len(factors), -1).float()

    for some, weights in zip(rows.split(count), out.split(count), strict=True):
        codes, scales, biases = format.split(some)
        factors = widened(scales), None if biases is None else widened(biases)
        weights.copy_(format.decode(torch, codes, *factors, lambda x: table[x.int()]))


@functools.cache
def cpu_kernels() -> Library:
    return cpu_library([CPU_SOURCE], [*CPU_FLAGS, *vector_flags()])


def type_number(dtype: torch.dtype) -> int:
    return _TYPES.index(dtype)


def matrix_fields(count: int, row_bytes: int, rows: Tensor | None, packing: Packing) -> tuple[Argument, ...]:
    """Return the fields of the C++ kernels' `PackedMatrix`."""
    format = format_of(packing)
    table = table_of(packing, torch.device("cpu")) if format.table else None
    decoder = format.bits, format.group_size, type_number(getattr(torch, format.scale_dtype)), table
    return count, format.columns(row_bytes), row_bytes, rows, *decoder


def _by_cpu_kernel(rows: Tensor, packing: Packing, out: Tensor) -> None:
    wide = torch.empty_like(out, dtype=torch.float32) if out.dtype == torch.float16 else out
    fields = matrix_fields(len(rows), rows.shape[1], rows, packing)
    cpu_kernels()("unpack", *fields, type_number(wide.dtype), wide)
    if wide is not out:
        out.copy_(wide)


def multiply_few(x: Tensor, rows: Tensor, packing: Packing) -> Tensor:
    """Return `x @ matrix.T` for a few tokens in fp32, by the C++ kernel, which decodes as it goes."""
    assert x.dtype == torch.float32 and x.shape[1] == format_of(packing).columns(rows.shape[1])
    y = x.new_empty(len(x), len(rows))
    fields = matrix_fields(len(rows), rows.shape[1], rows, packing)
    cpu_kernels()("multiply_few", *fields, len(x), x.contiguous(), y)
    return y


def _by_triton_kernel(rows: Tensor, packing: Packing, out: Tensor) -> None:
    from unified_trainer_torch.kernels import unpack_triton

    unpack_triton.call(rows, format_of(packing), table_of(packing, rows.device), out)


PATHS: dict[str, Callable[[Tensor, Packing, Tensor], None]] = {
    "triton": _by_triton_kernel,
    "cpu": _by_cpu_kernel,
    "reference": reference,
}


def trial_matrix(packing: Packing, rows: int) -> Packed:
    """Return a random matrix of at least 320 columns."""
    format, random = format_of(packing), np.random.RandomState(0)
    groups = -(-160 // format.group_size) * 2
    codes = random.randint(1 << format.bits, size=(rows, groups * format.group_size)).astype(np.uint8)
    return Packed.of(format, pack_codes(codes, format.bits), *random.normal(size=(2, rows, groups)))


def is_exact(path: str, packing: Packing, device: torch.device) -> bool:
    """Return whether a path decodes a small random matrix just as NumPy does."""
    matrix = trial_matrix(packing, 11)
    out = torch.empty(matrix.shape, dtype=torch.float32, device=device)
    PATHS[path](torch.from_numpy(matrix.rows).to(device), packing, out)
    return np.array_equal(out.cpu().numpy(), matrix.decoded(), equal_nan=True)
