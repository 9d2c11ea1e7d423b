"""Calls `generation_cpu.cpp`. A step makes hundreds of calls, so each does as little in Python as it can.

The kernels take bare pointers, so nothing may reach them unchecked.
"""

import functools
import logging
import struct

import torch
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.kernels.build import SOURCES, Unavailable
from unified_trainer.utils.platform import fast_matmul_allowed
from unified_trainer_torch.kernels.native import Library, cpu_library, pack, vector_flags
from unified_trainer_torch.kernels.unpack_paths import Packing, matrix_fields, type_number

log = logging.getLogger("unified_trainer.torch")

SOURCE = SOURCES / "generation_cpu.cpp"
MULTIPLE = 16
"""The columns of a matrix, and the size of a head, must be a multiple of this."""
DENSE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
CACHE_TYPES = (torch.float32, torch.bfloat16)
_FLOAT32 = torch.float32
_product_head, _norm_fields, _attention_fields = (struct.Struct(x).pack for x in ("5Q", "2Q2d3Q", "18Q"))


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


class StoredProduct:
    """Gives `x @ matrix.T` in fp32, for a matrix that `can_multiply`. Factors A and B add `x @ A.T @ B.T`."""

    def __init__(self, call: Library, stored: Tensor, packing: Packing | None, *factors: Tensor) -> None:
        assert can_multiply(stored, packing)
        *groups, rows, width = stored.shape
        if packing:
            fields = matrix_fields(rows, width, None, packing)
        else:
            size = stored.itemsize
            fields = rows, width, width * size, None, 8 * size, 0, type_number(stored.dtype), None
        self._call, self._stored, self._groups, self._rows, self._columns = (
            call,
            stored,
            groups,
            rows,
            fields[1],
        )
        self._adapter: tuple[int, Tensor | None, Tensor | None] = 0, None, None
        if factors:
            (down, up), extra = (x.float() for x in factors), -len(factors[0]) % MULTIPLE
            assert not groups and (down.shape[1], *up.shape) == (self._columns, rows, len(down))
            self._adapter = len(down) + extra, F.pad(down, (0, 0, 0, extra)), F.pad(up, (0, extra))
        self._tail = pack(groups[0] if groups else 1, *fields, *self._adapter)

    def __call__(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """Multiply. Each matrix of a stack is for the rows of x up to its entry in `ends`."""
        *leading, columns = x.shape
        assert x.dtype is _FLOAT32 and columns == self._columns
        assert not self._groups if ends is None else (ends.dtype, [len(ends)]) == (torch.int32, self._groups)
        x, y = x.contiguous(), x.new_empty((*leading, self._rows))
        pointers = x.data_ptr(), y.data_ptr(), self._stored.data_ptr(), 0 if ends is None else ends.data_ptr()
        self._call("stored_product", packed=_product_head(x.numel() // columns, *pointers) + self._tail)
        return y


def few_norms(call: Library, x: Tensor, weight: Tensor, offset: float, eps: float) -> Tensor:
    """Return an RMS norm times `weight + offset`, in fp32."""
    x, width = x.float().contiguous(), weight.numel()
    assert weight.dtype is _FLOAT32 and x.shape[-1] == width and not width % MULTIPLE
    y = torch.empty_like(x)
    pointers = x.data_ptr(), weight.data_ptr(), y.data_ptr()
    call("few_norms", packed=_norm_fields(x.numel() // width, width, eps, offset, *pointers))
    return y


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
    q, k, v = [x.float().contiguous() for x in new]
    (rows, tokens, heads, size), (keys, values) = q.shape, cache
    room, kv_heads, capacity, _ = keys.shape
    assert k.shape == v.shape == (rows, tokens, kv_heads, size) and starts.numel() == rows <= room
    cos, sin = rotation or (None, None)
    assert cos is None or (cos.shape, cos.dtype) == ((rows, tokens, 1, size // 2), torch.float32)
    sizes = rows, tokens, heads, size, kv_heads, capacity, window, type_number(keys.dtype)
    y = q.new_empty((rows, tokens, heads * size))
    tensors = starts, q, k, v, cos, sin, None if sinks is None else sinks.float(), keys, values, y
    call(
        "cached_attention",
        packed=_attention_fields(*sizes, *[0 if x is None else x.data_ptr() for x in tensors]),
    )
    return y
