"""Brings a loader's batches to the devices, step by step."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from unified_trainer.data.order import Position
from unified_trainer.dataflow.source import EpochFeed
from unified_trainer.engine.protocol import EpochEnd, StepBatch
from unified_trainer.utils.errors import DataflowError, InputError
from unified_trainer.utils.trees import describe, is_numpy, map_leaves
from unified_trainer_jax.custom import as_jax_input, check_traceable


class BatchTransfer:
    """Puts a copy of a batch on the devices. A loader may refill its arrays while a step reads them."""

    def __init__(self, sharding: Any, mesh: Mesh | None, *, jit_compile: bool) -> None:
        for leaf in jax.tree.leaves(sharding):
            _check_sharding(leaf, mesh)
        if mesh is None and jax.process_count() > 1:
            raise InputError(
                "There are several processes, but the model lies on no mesh. Put it on one of them all."
            )
        self._sharding, self._jit_compile = sharding, jit_compile
        self._replicated = mesh and NamedSharding(mesh, PartitionSpec())
        # On a CPU, a compiled function takes NumPy's arrays faster than `device_put` does.
        self._is_plain = sharding is None and mesh is None and jit_compile and jax.default_backend() == "cpu"

    def __call__(self, batch: Any) -> Any:
        try:
            batch = map_leaves(self._copy, batch)
        except DataflowError:
            check_traceable(map_leaves(as_jax_input, batch), "jit_compile")  # For a message about all of it
            raise
        if self._is_plain:
            return batch
        try:
            shardings = jax.tree.broadcast(self._sharding, batch, is_leaf=lambda node: node is None)
        except ValueError:
            raise DataflowError(
                f"`batch_sharding` is {describe(self._sharding)}, but the batch is {describe(batch)}. Give "
                "one sharding, or a tree like the batch that the loss gets."
            ) from None
        return jax.tree.map(self._to_device, batch, shardings)

    def _copy(self, leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.dtype.kind in "fiub":
            return leaf.copy()
        leaf = as_jax_input(leaf)
        if self._jit_compile:
            check_traceable(leaf, "jit_compile")
        return leaf.copy() if is_numpy(leaf) else leaf

    def _to_device(self, leaf: Any, sharding: Any) -> Any:
        if not (is_numpy(leaf) or isinstance(leaf, jax.Array)):
            return leaf
        if sharding is None or (not leaf.ndim and self._replicated):
            mesh = self._replicated and getattr(getattr(leaf, "sharding", None), "mesh", None)
            if self._replicated and mesh == self._replicated.mesh:
                return leaf
            sharding = self._replicated
        if len(getattr(sharding, "spec", ())) > leaf.ndim:
            raise DataflowError(
                f"`batch_sharding` is {sharding.spec}, with more axes than {describe(leaf)}. Name fewer."
            )
        try:
            if jax.process_count() > 1 and getattr(leaf, "is_fully_addressable", True):
                return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))
            return jax.device_put(leaf, sharding)
        except ValueError as error:
            raise DataflowError(
                f"`batch_sharding` cannot split {describe(leaf)} evenly, as "
                f"{getattr(sharding, 'spec', sharding)} over {len(sharding.device_set)} devices. Drop a "
                "short last batch, or pad it and report `weight`."
            ) from error


def _check_sharding(sharding: Any, mesh: Mesh | None) -> None:
    if not isinstance(sharding, Sharding):
        raise TypeError(
            f"`batch_sharding` holds {sharding!r}. Give a sharding, as in `NamedSharding(mesh, P('data'))`."
        )
    if mesh is None and len(sharding.device_set) > 1:
        raise InputError(
            f"`batch_sharding` spans {len(sharding.device_set)} devices, but the model's parameters lie on "
            "no mesh. Put them on the same one, as with `jax.device_put(state, NamedSharding(mesh, P()))`."
        )
    if mesh is not None and getattr(sharding, "mesh", None) != mesh:
        raise InputError(
            f"`batch_sharding` is {sharding}, but the model's parameters lie on {mesh}. Use one mesh."
        )


def feed(
    epochs: EpochFeed, position: Position, step: int, *, repeats: bool
) -> Iterator[StepBatch | EpochEnd]:
    """Yield the rest of one epoch or, with `repeats`, epoch after epoch. `step` is the last that is done."""
    start = step
    while True:
        for item in epochs.epoch_steps(position):
            if isinstance(item, StepBatch):
                step += 1
            elif epochs.is_exhausted(step, start, repeats=repeats):
                return
            yield item
        if not repeats:
            return
        position = item.position
