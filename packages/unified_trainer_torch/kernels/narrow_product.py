"""A GPU's product of a few tokens with a narrow or packed matrix as it is stored, and when it is used."""

import functools
import logging

import torch
from torch import Tensor

from unified_trainer_torch.kernels.unpack_operator import Choice, after_trial
from unified_trainer_torch.kernels.unpack_paths import Packing, format_of, trial_matrix

_warn_once = functools.cache(logging.getLogger("unified_trainer.torch").warning)

DEVICES = ("cuda",)
MOST_TOKENS = 64
"""More tokens share the cost of widening the matrix first."""
_HALVES = (torch.bfloat16, torch.float16)


def takes(tokens: int, dtype: torch.dtype, stored: Tensor, packing: Packing | None) -> bool:
    """Return whether the kernel is for this product in `dtype`. Warn once if it is, but cannot be used."""
    is_converted = packing is not None or (stored.dtype in _HALVES and stored.dtype != dtype)
    fits = 0 < tokens <= MOST_TOKENS and stored.is_contiguous()
    if not (stored.device.type in DEVICES and is_converted and fits):
        return False
    choice = choose(stored.device, dtype, packing or stored.dtype)
    if choice.reason:
        _warn_once(f"Generation widens each matrix for every token, since {choice.reason}.")
    return not choice.reason


def multiply(x: Tensor, stored: Tensor, packing: Packing | None) -> Tensor:
    """Return `x @ matrix.T` in the dtype of `x`, to which each weight is rounded as in `frozen_product`."""
    from unified_trainer_torch.kernels import narrow_triton

    count, width = stored.shape
    # The kernel takes bare pointers, so nothing may reach it unchecked.
    assert x.shape[1:] == (format_of(packing).columns(width) if packing else width,)
    assert stored.is_contiguous() and (stored.dtype == torch.uint8) == bool(packing)
    y = x.new_empty(len(x), count)
    narrow_triton.call(x.contiguous(), stored, packing, y)
    return y


@functools.cache
def choose(device: torch.device, dtype: torch.dtype, storage: Packing | torch.dtype) -> Choice:
    """Return the kernel if it builds and is right in `dtype`, for matrices of this format or type."""
    return after_trial("triton", lambda: _is_right(device, dtype, storage))


def _is_right(device: torch.device, dtype: torch.dtype, storage: Packing | torch.dtype) -> bool:
    """Compare each tile's product with that of the widened matrix on the host. TF32 would not pass."""
    from unified_trainer_torch.kernels.narrow_triton import TILES

    random, rows = torch.Generator().manual_seed(0), 35
    if isinstance(storage, torch.dtype):
        stored = weights = torch.randn(rows, 336, generator=random).to(storage)
        packing = None
    else:
        matrix, packing = trial_matrix(storage, rows), storage
        stored, weights = torch.from_numpy(matrix.rows), torch.from_numpy(matrix.decoded())

    def is_close(tokens: int) -> bool:
        x = torch.randn(tokens, weights.shape[1], generator=random).to(dtype)
        expected = x.double() @ weights.to(dtype).double().T
        error = multiply(x.to(device), stored.to(device), packing).cpu() - expected
        return bool(error.abs().max() <= max(1e-5, torch.finfo(dtype).eps) * expected.abs().max())

    return all(is_close(most - 1) for most in TILES)
