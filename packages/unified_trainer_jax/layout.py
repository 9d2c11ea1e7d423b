"""A Flax module's parameters under torch's names, and in torch's layouts on request."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from unified_trainer.engine.protocol import Array

Tensors = dict[str, jax.Array]


class Layout:
    """Takes a module apart into a flat dict of arrays, and puts it together inside a traced function."""

    def __init__(self, model: nnx.Module) -> None:
        self._graph, state = nnx.split(model, nnx.Param)
        self._tree = jax.tree.structure(state)
        paths = [path for path, _ in nnx.to_flat_state(state)]
        self._names = [_torch_name(path) for path in paths]
        self._kernels = {_torch_name(path) for path in paths if path[-1] == "kernel"}
        self.shapes = {
            name: leaf.shape for name, leaf in zip(self._names, jax.tree.leaves(state), strict=True)
        }

    def merge(self, weights: Mapping[str, jax.Array]) -> Any:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, [weights[name] for name in self._names]))

    def convert(self, name: str, value: Array) -> Array:
        """Between Flax's layout and torch's, either way: a kernel is a transposed weight."""
        return value.T if name in self._kernels else value


def _torch_name(path: tuple[object, ...]) -> str:
    *modules, leaf = map(str, path)
    return ".".join([*modules, "weight" if leaf in ("kernel", "scale", "embedding") else leaf])
