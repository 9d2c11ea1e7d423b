"""`create_padded_tensor`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe


def create_padded_tensor(tensor: Any, desired_shape: Sequence[int], padding_value: float = 0) -> Any:
    """A torch tensor or a NumPy array, filled up at the end of each axis. At an equal shape, itself."""
    if not (isinstance(tensor, np.ndarray) or hasattr(tensor, "new_full")):
        raise InputError(f"`tensor` is {describe(tensor)}. Give a torch tensor or a NumPy array.")
    shape, desired = tuple(tensor.shape), tuple(desired_shape)
    if len(shape) != len(desired) or any(new < old for old, new in zip(shape, desired, strict=True)):
        raise InputError(
            f"`desired_shape` is {desired}, and the tensor's is {shape}. Give as many axes, none of them "
            "shorter."
        )
    if shape == desired:
        return tensor
    if isinstance(tensor, np.ndarray):
        result = np.full(desired, padding_value, tensor.dtype)
    else:
        result = tensor.new_full(desired, padding_value)
    result[tuple(map(slice, shape))] = tensor
    return result
