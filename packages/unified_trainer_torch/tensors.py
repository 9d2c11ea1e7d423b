"""A torch module's tensors, and a user's batches, between the host and the device."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from unified_trainer.engine.layout import Names, TensorLayout, TensorSpec
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array, TensorState
from unified_trainer.model_io.loading import open_model
from unified_trainer.model_io.restore import load_model
from unified_trainer.utils.dtypes import is_ml_dtype, numpy_dtype
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import is_numpy
from unified_trainer_torch.device import to_device

Module = TypeVar("Module", bound=nn.Module)

_BITS = {1: (torch.uint8, np.uint8), 2: (torch.int16, np.int16)}
"""The integers as which bf16 and fp8 are converted, since `Tensor.numpy` does not know them."""
_AS_THEY_ARE = {np.dtype(np.float32), np.dtype(np.int64)}
_CPU = torch.device("cpu")


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def to_numpy(tensor: Tensor) -> Array:
    """Return a copy in the same dtype."""
    tensor, name = tensor.detach().to("cpu", copy=True), spec_of(tensor).dtype
    if is_ml_dtype(name):
        return tensor.view(_BITS[tensor.itemsize][0]).numpy().view(numpy_dtype(name))
    return tensor.numpy()


def from_numpy(array: Array) -> Tensor:
    """Return a tensor, which may share the array's memory."""
    array = np.require(array, requirements=["C", "W"])
    if is_ml_dtype(array.dtype.name):
        return torch.from_numpy(array.view(_BITS[array.itemsize][1])).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def as_input(leaf: Any, device: torch.device, *, double: bool = False) -> Any:
    """Convert a leaf of a user's batch. NumPy's usual dtypes become those that torch's layers want."""
    if type(leaf) is np.ndarray and leaf.dtype in _AS_THEY_ARE and leaf.flags.carray and device == _CPU:
        return torch.from_numpy(leaf)
    if isinstance(leaf, Tensor):
        if leaf.dtype is torch.float64 and device.type == "mps":  # Metal has no such type.
            leaf = leaf.float()
        return leaf.to(device, non_blocking=device.type == "cuda")
    if not is_numpy(leaf):
        return leaf
    if leaf.dtype == np.int32 or (leaf.dtype == np.float64 and not double):
        leaf = leaf.astype(np.int64 if leaf.dtype == np.int32 else np.float32)
    elif not (leaf.flags.c_contiguous and leaf.flags.writeable):
        leaf = leaf.copy()
    leaf = np.asarray(leaf)
    return from_numpy(leaf).to(device) if leaf.dtype.kind == "V" else to_device(leaf, device)


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict` with a tied tensor only once, and without `torch.compile`'s prefixes."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"`{name}` is lazy, and has no shape yet. Call the model once on a batch first.")
        if isinstance(tensor, Tensor):
            first.setdefault(id(tensor), (name.replace("_orig_mod.", ""), tensor))
    return dict(first.values())


def layout_of(tensors: Mapping[str, Tensor]) -> TensorLayout:
    return TensorLayout({name: spec_of(tensor) for name, tensor in tensors.items()})


class ModuleState(TensorState):
    """A module as it is now, and any further groups of tensors."""

    def __init__(self, model: nn.Module, names: Names | None = None, **groups: Mapping[str, Tensor]) -> None:
        tensors = model_tensors(model)
        layout = layout_of(tensors).renamed(names)
        trained = {name for name, tensor in tensors.items() if tensor.requires_grad}
        self._tensors = {WEIGHTS: tensors, BUFFERS: tensors, **groups}
        self._layouts = {
            WEIGHTS: layout.subset(name for name in tensors if name in trained),
            BUFFERS: layout.subset(name for name in tensors if name not in trained),
            **{group: layout_of(tensors) for group, tensors in groups.items()},
        }

    def layouts(self) -> Mapping[str, TensorLayout]:
        return self._layouts

    def get(self, group: str, native_name: str) -> Array:
        return to_numpy(self._tensors[group][native_name])

    def put(self, group: str, native_name: str, value: Array) -> None:
        self._tensors[group][native_name].detach().copy_(from_numpy(value))


def load_into(
    model: Module, saved: str | os.PathLike[str], *, ema: bool = False, names: Names | None = None
) -> Module:
    """Give a module the weights of a run or checkpoint of any backend, in place. No code is imported."""
    load_model(ModuleState(model, names), open_model(saved), ema=ema)
    return model
