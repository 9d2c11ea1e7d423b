"""An MLX module's tensors under torch's names and layouts, and a user's batches."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from unified_trainer.engine.layout import Names, StoredForm, TensorLayout, TensorSpec, resolve_name_clashes
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array, TensorState
from unified_trainer.engine.recurrent import second_bias_of
from unified_trainer.model_io.loading import open_model
from unified_trainer.model_io.restore import load_model
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import is_array, is_numpy

Tensors = dict[str, mx.array]
Module = TypeVar("Module", bound=nn.Module)

_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PROJECTIONS = ("query_proj", "key_proj", "value_proj")


def flat(tree: Any) -> Tensors:
    return dict(tree_flatten(tree))


def assign(model: nn.Module, tensors: Mapping[str, mx.array]) -> None:
    if tensors:
        model.update(tree_unflatten(list(tensors.items())))


def spec_of(tensor: mx.array) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), str(tensor.dtype).rpartition(".")[2])


def to_numpy(tensor: mx.array) -> Array:
    """Return a copy in the same dtype."""
    if tensor.dtype == mx.bfloat16:
        return np.array(tensor.astype(mx.float32)).astype(numpy_dtype("bfloat16"))
    return np.array(tensor)


def from_numpy(array: Array, dtype: mx.Dtype | None = None) -> mx.array:
    if array.dtype.name == "bfloat16" and (dtype or mx.bfloat16) == mx.bfloat16:  # With no fp32 copy
        mx.eval(tensor := mx.array(array.view(np.uint16)).view(mx.bfloat16))
        return tensor
    if array.dtype.kind == "V":  # bf16 and fp8
        return mx.array(array.astype(np.float32), dtype or mx.bfloat16)
    return mx.array(array, dtype)


def as_input(leaf: Any) -> Any:
    """Convert a leaf of a user's batch, which may be another framework's tensor."""
    if type(leaf) is np.ndarray and leaf.dtype.kind in "fiub":
        return mx.array(leaf)
    if isinstance(leaf, mx.array) or not is_array(leaf):
        return leaf
    return from_numpy(array) if is_numpy(array := np.asarray(leaf)) else leaf


def layout_of(model: nn.Module, trained: Collection[str] = ()) -> TensorLayout:
    """Return the layout, in which a layer that is used twice counts once, under its first name.

    With `trained`, tensors that train are not joined with others that do not.
    """
    layers, tensors = dict(model.named_modules()), flat(model.parameters())
    names_of: dict[tuple[int, str], list[str]] = {}
    for name in tensors:
        names_of.setdefault(_slot(model, name), []).append(name)
    forms = {}
    for names in names_of.values():
        form, *copies = (_form(name.split("."), tensors[name].ndim, layers) for name in names)
        owner = layers.get(names[0].rpartition(".")[0])
        is_cell = isinstance(owner, nn.LSTM | nn.GRU) and not (trained and _is_partly_frozen(owner))
        forms[names[0]] = replace(form, may_be_recurrent=is_cell, copies=tuple(copy.name for copy in copies))
    return TensorLayout(
        {name: spec_of(tensors[name]) for name in forms}, resolve_name_clashes(forms, trained)
    ).with_cells()


def _is_partly_frozen(layer: nn.Module) -> bool:
    return 0 < len(flat(layer.trainable_parameters())) < len(flat(layer.parameters()))


def _form(path: list[str], rank: int, layers: Mapping[str, nn.Module]) -> StoredForm:
    def layer(depth: int) -> Any:
        return layers.get(".".join(path[:depth])) if depth >= 0 else None

    owner, parent = layer(len(path) - 1), layer(len(path) - 2)
    # A `Sequential` has no `layers` in torch.
    kept = [
        key
        for depth, key in enumerate(path)
        if key != "layers" or not isinstance(layer(depth), nn.Sequential)
    ]
    if isinstance(parent, nn.MultiHeadAttention) and path[-2] in _PROJECTIONS:
        shapes = {
            parent[name].weight.shape if type(parent[name]) is nn.Linear else () for name in _PROJECTIONS
        }
        if len(shapes) == 1 and shapes != {()} and path[-1] in ("weight", "bias"):
            return StoredForm(
                ".".join([*kept[:-2], f"in_proj_{path[-1]}"]), part=_PROJECTIONS.index(path[-2])
            )
    name, window = ".".join(kept), range(1, rank - 1)  # A convolution's weight is [out, *window, in].
    if path[-1] == "weight" and isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return StoredForm(name, (0, rank - 1, *window))
    if path[-1] == "weight" and isinstance(owner, _TRANSPOSED_CONVOLUTIONS):
        return StoredForm(name, (rank - 1, 0, *window))
    return StoredForm(name)


def _slot(model: nn.Module, name: str) -> tuple[int, str]:
    """Return where a parameter is kept. A layer that the model holds twice has two names for each slot."""
    *path, key = name.split(".")
    owner: Any = model
    for part in path:
        owner = owner[part] if isinstance(owner, dict) else owner[int(part)]
    return id(owner), key


def refuse_shared_arrays(model: nn.Module) -> None:
    """Refuse two parameters that are one array, unless both are frozen: MLX would train them apart."""
    trained = flat(model.trainable_parameters())
    names_of: dict[int, list[str]] = {}
    for name, array in flat(model.parameters()).items():
        names_of.setdefault(id(array), []).append(name)
    for names in names_of.values():
        if len(names) == 1 or not (first := next((name for name in names if name in trained), None)):
            continue
        if other := next((name for name in names if _slot(model, name) != _slot(model, first)), None):
            raise InputError(
                f"The parameters `{first}` and `{other}` are one array, but MLX would train them apart. "
                "To tie them, use one layer twice, or an embedding's `as_linear`. To train them apart, "
                "give each an array of its own, as with `mx.array(weight)`."
            )


class ModuleState(TensorState):
    """A module as it is now, and any further groups of tensors."""

    adopts_buffer_types = False
    """A batch norm's statistics take the type of the batches, so a resume gives them the saved one."""

    def __init__(self, model: nn.Module, names: Names | None = None, **groups: Tensors) -> None:
        self._model, tensors = model, flat(model.parameters())
        layout = layout_of(model).renamed(names)
        # What is stored together, as a recurrent layer's two biases are, stays in one group.
        units = {name: second_bias_of(form.name) for name, form in layout.forms.items()}
        trains = {units[name] for name in flat(model.trainable_parameters()) if name in units}
        trained = dict.fromkeys(name for name in units if units[name] in trains)
        self._tensors = {WEIGHTS: tensors, BUFFERS: tensors, **groups}
        buffers = layout.subset(name for name in units if name not in trained)
        self._layouts = {WEIGHTS: layout.subset(trained), BUFFERS: buffers}
        for group, arrays in groups.items():
            self._layouts[group] = TensorLayout({name: spec_of(array) for name, array in arrays.items()})

    def layouts(self) -> Mapping[str, TensorLayout]:
        return self._layouts

    def get(self, group: str, native_name: str) -> Array:
        return to_numpy(self._tensors[group][native_name])

    def put(self, group: str, native_name: str, value: Array) -> None:
        tensors = self._tensors[group]
        keeps_type = group != BUFFERS or not self.adopts_buffer_types
        tensors[native_name] = from_numpy(value, tensors[native_name].dtype if keeps_type else None)
        assign(self._model, {native_name: tensors[native_name]})


def load_into(
    model: Module, saved: str | os.PathLike[str], *, ema: bool = False, names: Names | None = None
) -> Module:
    """Give a module the weights of a run or checkpoint of any backend, in place. No code is imported."""
    load_model(ModuleState(model, names), open_model(saved), ema=ema)
    return model
