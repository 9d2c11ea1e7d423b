"""Calls `generation_cpu.cpp`: products with matrices as they are stored, and attention over a cache."""

import functools
import logging

import torch
from torch import Tensor

from unified_trainer.utils.platform import fast_matmul_allowed
from unified_trainer_torch.kernels.build import SOURCES, Argument, Unavailable
from unified_trainer_torch.kernels.native import Library, cpu_library, vector_flags
from unified_trainer_torch.kernels.unpack_paths import Packing, matrix_fields, type_number

log = logging.getLogger("unified_trainer.torch")

SOURCE = SOURCES / "generation_cpu.cpp"
MULTIPLE = 16
"""The columns of a matrix, and the size of a head, must be a multiple of this."""
DENSE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
CACHE_TYPES = (torch.float32, torch.bfloat16)


def compiler_flags(vectors: tuple[str, ...]) -> list[str]:
    """Add to the flags for a set of vector instructions. Every CPU with AVX2 also converts fp16."""
    return ["-ffp-contract=fast", *vectors, *(["-mf16c"] if "-mfma" in vectors else [])]


def generation_kernels(device: torch.device) -> Library | None:
    """Return the kernels, or None if they are not for this device, are off, or cannot be built."""
    return _library() if device.type == "cpu" and fast_matmul_allowed() else None


@functools.cache
def _library() -> Library | None:
    try:
        return cpu_library([SOURCE], compiler_flags(vector_flags()))
    except Unavailable as reason:
        log.warning("Generation runs on torch's own operators, which is slower, since %s.", reason)
        return None


def can_multiply(stored: Tensor, packing: Packing | None) -> bool:
    is_dense = stored.dtype in DENSE_TYPES and stored.shape[-1] % MULTIPLE == 0
    return (is_dense or packing is not None) and stored.is_contiguous()


def stored_product(
    call: Library, x: Tensor, stored: Tensor, packing: Packing | None, ends: Tensor | None = None
) -> Tensor:
    """Return `x @ matrix.T` in fp32. With `ends`, each matrix of a stack is for the rows up to its end."""
    *groups, rows, width = stored.shape
    fields = _matrix_fields(rows, width, stored.dtype, packing)
    *leading, columns = x.shape
    # The kernel takes bare pointers, so nothing may reach it unchecked.
    assert x.dtype == torch.float32 and columns == fields[1]
    assert not groups if ends is None else (ends.dtype, [*ends.shape]) == (torch.int32, groups)
    x, y = x.contiguous(), x.new_empty((*leading, rows))
    call("stored_product", x.numel() // columns, x, y, stored, ends, groups[0] if groups else 1, *fields)
    return y


@functools.cache
def _matrix_fields(
    rows: int, width: int, dtype: torch.dtype, packing: Packing | None
) -> tuple[Argument, ...]:
    if packing:
        return matrix_fields(rows, width, None, packing)
    return rows, width, width * dtype.itemsize, None, 8 * dtype.itemsize, 0, type_number(dtype), None


def cached_attention(
    call: Library,
    new: tuple[Tensor, Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    starts: Tensor,
    window: int,
    rotation: tuple[Tensor, Tensor] | None,
    sinks: Tensor | None,
) -> Tensor:
    """Rotate the `new` queries and keys, add the keys and values to the cache, and attend, in fp32.

    They are [rows, tokens, heads, size], and the cache is [rows, heads, capacity, size]. The caller sees to
    it that each row has room after its start.
    """
    q, k, v = (x.float().contiguous() for x in new)
    (rows, tokens, heads, size), (keys, values) = q.shape, cache
    kv_heads, capacity = keys.shape[1:3]
    assert k.shape == v.shape == (rows, tokens, kv_heads, size) and len(starts) == rows <= len(keys)
    cos, sin = rotation or (None, None)
    assert cos is None or (cos.shape, cos.dtype) == ((rows, tokens, 1, size // 2), torch.float32)
    sizes = rows, tokens, heads, size, kv_heads, capacity, window, type_number(keys.dtype)
    y = q.new_empty((rows, tokens, heads * size))
    sinks = None if sinks is None else sinks.float()
    call("cached_attention", *sizes, starts, q, k, v, cos, sin, sinks, keys, values, y)
    return y
