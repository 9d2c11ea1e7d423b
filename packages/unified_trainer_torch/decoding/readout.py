"""Runs a `Readout` on the device."""

import numpy as np
import torch
from torch import Tensor

from unified_trainer.engine.decoder import ArrayOps, Readout
from unified_trainer.engine.protocol import Array
from unified_trainer_torch.tensors import as_input

_MOST_SELECTED = 256
"""The most values that a CPU picks with `topk`. For more, NumPy's vectorized sort is many times faster."""


def _largest(x: Tensor, count: int) -> Tensor:
    if count == 1:
        return x.amax(-1, keepdim=True)
    if x.is_cpu and count > _MOST_SELECTED:
        return torch.from_numpy(np.sort(x.numpy())).flip(-1)[..., :count]
    return x.topk(count).values


def _take(x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(-1, indices.long().expand(*x.shape[:-1], -1))


_OPS = ArrayOps(torch, _largest, _take)


def read_out(readout: Readout, logits: Tensor, *arrays: Array) -> Array:
    """Return the readout's result on the host. This is where a step waits for the device."""
    return _on_host(readout(_OPS, logits.float(), *(as_input(array, logits.device) for array in arrays)))


def _on_host(result: Tensor) -> Array:
    return result.cpu().numpy()
