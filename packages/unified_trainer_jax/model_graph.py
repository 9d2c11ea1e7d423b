"""Takes a model apart into flat dicts of arrays, and puts it together again, also in a traced function."""

import logging
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import flax
import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import DictKey, GetAttrKey, SequenceKey, keystr, tree_flatten_with_path

from unified_trainer.engine.layout import StoredForm, TensorLayout, TensorSpec, resolve_name_clashes
from unified_trainer.utils.errors import quoted
from unified_trainer.utils.trees import is_numpy
from unified_trainer_jax.layout import Path, is_stock_cell, linen_form, nnx_form
from unified_trainer_jax.tensors import Tensors, is_key, spec_of

log = logging.getLogger("unified_trainer.jax")

Mode = Literal["train", "evaluate", "train without dropout"]

_LINEN_STATE = {"params", "batch_stats", "cache", "intermediates", "constants"}


class _Leaf(NamedTuple):
    path: Path
    value: Any
    role: Literal["weight", "buffer", "stream", "static"]

    @property
    def name(self) -> str:
        return ".".join(self.path)


def split_model(model: Any) -> "ModelGraph":
    if isinstance(model, flax.linen.Module):
        raise TypeError("A Linen module holds no weights. Give the variables that its `init` returns.")
    if isinstance(model, nnx.Module):
        return NnxGraph(model)
    if any(map(_is_module, jax.tree.leaves(model, _is_module))):
        raise TypeError(
            f"The model is a {type(model).__name__} of NNX modules. Hold them in `nnx.Dict` or `nnx.List`."
        )
    return ModelGraph(model)


class ModelGraph:
    """The structure of a pytree model, apart from its arrays. Of Linen's variables, only `params` trains."""

    def __init__(self, model: Any) -> None:
        has_params = isinstance(model, Mapping) and "params" in model
        self._is_linen = has_params and all(isinstance(collection, Mapping) for collection in model.values())
        self._treedef: Any = jax.tree.structure(self._tree(model))
        leaves = list(self._leaves(model))
        tensors = [leaf for leaf in leaves if leaf.role in ("weight", "buffer")]
        specs = {leaf.name: spec_of(_as_array(leaf.value)) for leaf in tensors}
        if len(specs) < len(tensors):
            raise ValueError("Two of the model's arrays have the same dotted path. Rename one.")
        self.trained = [leaf.name for leaf in leaves if leaf.role == "weight"]
        forms = resolve_name_clashes(self._forms(model, tensors, specs), set(self.trained))
        self.layout = TensorLayout(specs, forms).with_cells()
        idle = {leaf.path[0] for leaf in tensors if leaf.role == "buffer" and _may_train(leaf.value)}
        if self._is_linen and (collections := sorted(idle - _LINEN_STATE)):
            log.warning(
                "The model is taken for Linen's variables, so %s does not train.", quoted(collections)
            )
        # Without the arrays, which would be kept alive.
        self._slots = [leaf._replace(value=None) if leaf.name in specs else leaf for leaf in leaves]
        names = self._names_for_optimizer()
        self._order = jax.tree.leaves(names)
        self._trained_treedef: Any = jax.tree.structure(names)

    def tensors(self, model: Any) -> Tensors:
        """Return the model's weights and buffers as they are now."""
        leaves = (leaf for leaf in self._leaves(model) if leaf.name in self.layout.native)
        return {leaf.name: _as_array(leaf.value) for leaf in leaves}

    def leaves(self, model: Any) -> dict[str, Any]:
        """Return the weights and buffers as the very objects that the model holds, without converting any."""
        return {leaf.name: leaf.value for leaf in self._leaves(model) if leaf.role in ("weight", "buffer")}

    def merge(self, tensors: Tensors, mode: Mode | None = None, key: jax.Array | None = None) -> Any:
        """Return a new model with these tensors. The random streams of NNX start from `key`."""
        return self._treedef.unflatten([tensors.get(slot.name, slot.value) for slot in self._slots])

    def update(self, model: Any, tensors: Tensors) -> Any:
        """Put the tensors into the model, in place as far as its containers allow, and return it."""
        return _assigned(model, self.merge(self.tensors(model) | tensors))

    def layers(self, model: Any) -> dict[str, Any]:
        return {}

    def structure(self, model: Any) -> Any:
        """Return all of a model but its arrays, for comparing."""
        return jax.tree.structure(model)

    def as_tree(self, weights: Tensors) -> Any:
        """Return the weights in the model's own structure, which an optimizer's masks and labels refer to."""
        return self._trained_treedef.unflatten([weights[name] for name in self._order])

    def from_tree(self, tree: Any) -> Tensors:
        return dict(zip(self._order, self._trained_treedef.flatten_up_to(tree), strict=True))

    def _names_for_optimizer(self) -> Any:
        names = self._treedef.unflatten(
            [slot.name if slot.role == "weight" else None for slot in self._slots]
        )
        return {"params": names["params"]} if self._is_linen else names

    def _tree(self, model: Any) -> Any:
        return flax.core.unfreeze(model) if self._is_linen else model

    def _leaves(self, model: Any) -> Iterator[_Leaf]:
        variables, _ = tree_flatten_with_path(model, lambda node: isinstance(node, nnx.Variable))
        state = {
            keys for keys, node in variables if isinstance(node, nnx.Variable) and not _is_parameter(node)
        }
        for keys, value, is_quantised in _flatten(self._tree(model)):
            is_state = keys[:-1] in state
            # A Python float in a dict is a weight, and one in a module is a setting.
            is_number = isinstance(value, float) and all(
                isinstance(key, DictKey | SequenceKey) for key in keys
            )
            path = _path(keys) or ("weight",)
            if not (_is_tensor(value) or is_number):
                yield _Leaf(path, value, "static")
            else:
                is_frozen = is_quantised or is_state or (self._is_linen and path[0] != "params")
                trains = _may_train(value) and not is_frozen
                yield _Leaf(path, value, "weight" if trains else "buffer")

    def _forms(
        self, model: Any, leaves: list[_Leaf], specs: Mapping[str, TensorSpec]
    ) -> dict[str, StoredForm]:
        if not (self._is_linen or any(leaf.path[-1] == "kernel" for leaf in leaves)):
            return {}
        inner = {leaf.name: leaf.path[1:] for leaf in leaves if leaf.path[0] in ("params", "batch_stats")}
        paths = inner if self._is_linen else {leaf.name: leaf.path for leaf in leaves}
        shapes = {path: specs[name].shape for name, path in paths.items()}
        return {
            name: replace(linen_form(path, specs[name].shape, shapes), may_be_recurrent=True)
            for name, path in paths.items()
        }


class NnxGraph(ModelGraph):
    """The structure of an NNX module, in which an `nnx.Param` trains unless it has `trainable=False`."""

    def __init__(self, model: nnx.Module) -> None:
        self._graph, self._frozen = nnx.graphdef(model), _frozen_norms(model)
        self._keys = {tuple(map(str, path)): path for path, _ in nnx.to_flat_state(nnx.state(model))}
        super().__init__(model)

    def merge(self, tensors: Tensors, mode: Mode | None = None, key: jax.Array | None = None) -> Any:
        if key is not None:
            streams = [slot for slot in self._slots if slot.role == "stream"]
            tensors = tensors | {
                slot.name: _restarted(slot.value, key, at) for at, slot in enumerate(streams)
            }
        model = nnx.merge(self._graph, super().merge(tensors), copy=True)
        if mode is None:
            return model
        model.train() if mode == "train" else model.eval()
        if mode == "train without dropout":
            model.set_attributes(use_running_average=False, raise_if_not_found=False)
        for name in self._frozen:
            self.layers(model)[name].use_running_average = True
        return model

    def update(self, model: Any, tensors: Tensors) -> Any:
        leaves = [tensors.get(leaf.name, leaf.value) for leaf in self._leaves(model)]
        nnx.update(model, jax.tree.unflatten(jax.tree.structure(self._tree(model)), leaves))
        return model

    def layers(self, model: Any) -> dict[str, Any]:
        return {".".join(path): layer for path, layer in _modules(model).items()}

    def structure(self, model: Any) -> Any:
        return nnx.graphdef(model)

    def _names_for_optimizer(self) -> Any:
        weights = [slot for slot in self._slots if slot.role == "weight"]
        names: dict[Any, Any] = {self._keys.get(slot.path, slot.path): slot.name for slot in weights}
        return nnx.from_flat_state(names)

    def _tree(self, model: Any) -> Any:
        return nnx.state(model)

    def _leaves(self, model: Any) -> Iterator[_Leaf]:
        variables, _ = tree_flatten_with_path(self._tree(model), lambda node: isinstance(node, nnx.Variable))
        for outer, variable in variables:
            is_parameter = _is_parameter(variable)
            for inner, value, is_quantised in _flatten(variable):
                path = (*_path(outer), *_path(inner[1:]))
                if not _is_tensor(value):
                    yield _Leaf(path, value, "static")
                elif isinstance(variable, nnx.RngState):
                    yield _Leaf(path, value, "stream")
                else:
                    trains = is_parameter and _may_train(value) and not is_quantised
                    yield _Leaf(path, value, "weight" if trains else "buffer")

    def _forms(
        self, model: Any, leaves: list[_Leaf], specs: Mapping[str, TensorSpec]
    ) -> dict[str, StoredForm]:
        layers = _modules(model)
        forms = {leaf.name: nnx_form(leaf.path, specs[leaf.name].shape, layers) for leaf in leaves}
        for cell in (path for path, layer in layers.items() if is_stock_cell(layer)):
            inside = [leaf for leaf in leaves if leaf.path[: len(cell)] == cell]
            if len({leaf.role for leaf in inside}) == 1:  # Or it is partly frozen.
                forms |= {leaf.name: replace(forms[leaf.name], may_be_recurrent=True) for leaf in inside}
        return forms


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)


def _is_parameter(variable: Any) -> bool:
    return isinstance(variable, nnx.Param) and variable.get_metadata().get("trainable", True)


def _frozen_norms(model: nnx.Module) -> list[str]:
    """Return the batch norms that use running averages for another reason than the model's eval mode."""
    layers = {".".join(path): layer for path, layer in _modules(model).items()}
    flags = ("deterministic", "use_running_average")
    trains = any(getattr(layer, flag, None) is False for layer in layers.values() for flag in flags)
    frozen = []
    for name, layer in layers.items():
        if isinstance(layer, nnx.BatchNorm) and layer.use_running_average:
            is_fixed = layer.scale is not None and not _is_parameter(layer.scale)
            if trains or is_fixed:
                frozen.append(name)
    return frozen


def _modules(model: nnx.Module) -> dict[Path, Any]:
    return {tuple(map(str, path)): node for path, node in nnx.iter_graph(model) if _is_module(node)}


def _flatten(tree: Any) -> Iterator[tuple[tuple[Any, ...], Any, bool]]:
    """Yield each leaf with its keys, and whether it is part of a quantised array of Qwix or AQT."""
    nodes, _ = tree_flatten_with_path(tree, lambda node: node is not tree and hasattr(node, "qvalue"))
    for keys, node in nodes:
        for inner, leaf in tree_flatten_with_path(node)[0]:
            yield (*keys, *inner), leaf, hasattr(node, "qvalue")


def _path(keys: tuple[Any, ...]) -> Path:
    is_boxed = len(keys) > 1 and keys[-1] == GetAttrKey("value")  # As by `linen.with_partitioning`
    return tuple(keystr((key,), simple=True) for key in keys[: len(keys) - is_boxed])


def _is_tensor(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) or is_numpy(value)


def _as_array(value: Any) -> Any:
    return value if isinstance(value, jax.Array | jax.ShapeDtypeStruct) else jnp.asarray(value)


def _may_train(value: Any) -> bool:
    dtype = getattr(value, "dtype", jnp.dtype(float))
    return jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1


def _restarted(old: Any, key: jax.Array, index: int) -> jax.Array:
    if not is_key(old):
        return jnp.zeros(old.shape, old.dtype)
    return jax.random.split(jax.random.fold_in(key, index), old.shape)


def _assigned(old: Any, new: Any) -> Any:
    if isinstance(old, MutableMapping | list):
        for key in range(len(old)) if isinstance(old, list) else list(old):
            old[key] = _assigned(old[key], new[key])
        return old
    if isinstance(old, flax.core.FrozenDict):
        return flax.core.freeze(new)
    if type(old) is tuple:
        return tuple(map(_assigned, old, new))
    return new
