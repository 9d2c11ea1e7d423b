"""Allocates the results of our own operations, so that a CPU's heap has no holes between them.

torch asks glibc for aligned memory, which needs a little more room than a freed tensor of the same size has
left. So the temporaries between activations would all stay, as holes. NumPy takes plain memory.
"""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
_MIN_BYTES = 1 << 17
"""Smaller holes are filled by other tensors."""
_SAME_SIZE = {torch.float32: np.float32, torch.bfloat16: np.int16, torch.float16: np.float16}


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return a contiguous tensor on the device of `like`, by default with its shape and dtype."""
    shape, dtype = shape or tuple(like.shape), dtype or like.dtype
    if torch.compiler.is_compiling() or type(like) is not Tensor or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    return empty_on_cpu(shape, dtype)


def empty_on_cpu(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype not in _SAME_SIZE or (size := math.prod(shape) * dtype.itemsize) < _MIN_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    room = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(room.data)) % _ALIGNMENT
    x = torch.from_numpy(np.ndarray(shape, _SAME_SIZE[dtype], room, offset))
    return x.view(dtype).detach() if dtype == torch.bfloat16 else x
