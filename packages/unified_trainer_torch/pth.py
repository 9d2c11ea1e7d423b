"""Flat state dicts in torch's own file format. Reading uses the weights-only loader, so no code can run."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import torch

from unified_trainer.engine.protocol import Array
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.tensors import from_numpy

_WRAPPERS = ("_forward_module.", "_orig_mod.", "module.")
"""What DeepSpeed, `torch.compile` and `DistributedDataParallel` put before each name."""


def read(path: Path) -> dict[str, Array]:
    """Return the tensors of a file, as views of it where it can be mapped."""
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"{path} is not in torch's zip format, and torch {torch.__version__} cannot check any other "
                "for objects other than tensors. If it is in the old format, load it under torch 2.13 with "
                "`weights_only=True`, and `torch.save` it again."
            ) from None
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which could run code when loaded. "
            "Save the model's `state_dict()` alone."
        ) from None
    except Exception as error:  # A damaged file can raise anything.
        cause = str(error).partition(".")[0]
        raise InputError(f"{path} is damaged or cut short ({cause}). Fetch or export it again.") from None
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds no state dict. Save the model's `state_dict()`.")
    return {_unwrapped(str(name)): _as_array(path, name, value) for name, value in content.items()}


def write(path: Path, tensors: Mapping[str, Array]) -> None:
    try:
        with path.open("wb") as file:
            torch.save({name: from_numpy(array) for name, array in tensors.items()}, file)
    except RuntimeError as error:  # How torch reports a full disk
        raise OSError(str(error)) from error


def _unwrapped(name: str) -> str:
    for prefix in _WRAPPERS:
        name = name.removeprefix(prefix)
    return name


def _as_array(path: Path, name: object, value: object) -> Array:
    types = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    if not (isinstance(value, torch.Tensor) and value.dtype in types and value.layout == torch.strided):
        raise InputError(
            f"{path}: {name} is no plain tensor of floats. Save the model's `state_dict()` alone."
        )
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return value.detach().numpy()
