"""The devices of a run as a mesh, and the arrays that lie on it."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from unified_trainer.engine.protocol import Array
from unified_trainer.engine.recipe import Recipe
from unified_trainer.utils.errors import InputError
from unified_trainer_jax.distributed import gather_numbers

AXES = REPLICA, SHARD = "replica", "shard"
"""The mesh has a row for each group of devices, which holds one copy of the state."""
REPLICATED, ROWS = PartitionSpec(), PartitionSpec(AXES)


def mesh_for(recipe: Recipe) -> Mesh:
    if not recipe.jit_compile:
        raise InputError("`training.jit_compile` is false, but JAX needs it on several devices. Remove it.")
    processes = gather_numbers(recipe.assignment.first, jax.process_index())
    by_process = (jax.local_devices(process)[: recipe.assignment.local] for process in processes)
    in_order = np.array([device for devices in by_process for device in devices])
    return Mesh(in_order.reshape(recipe.assignment.groups, -1), AXES)


def by_rows(tree: Any, mesh: Mesh) -> Any:
    """Return global arrays, sharded by rows, to which this process gives the rows in `tree`."""
    sharding = NamedSharding(mesh, ROWS)
    return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(sharding, rows), tree)


def own_rows(array: jax.Array) -> Array:
    """Return this process's part of an array that is sharded by rows, on the host."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
    return np.concatenate([shard.data for shard in shards])


def replicated(array: jax.Array, mesh: Mesh) -> jax.Array:
    """Return an array that each process has, on all devices. On its own device it is not copied."""
    copies = [jax.device_put(array, device) for device in mesh.local_devices]
    return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, REPLICATED), copies)


def all_gather(variable: Any) -> Any:
    """Gather a variable that is `cut_along` an axis and `travels_in` a dtype. Call it within `shard_map`."""
    metadata = variable.get_metadata()
    if (axis := metadata.get("cut_along")) is None:
        return variable
    if (shard := variable.get_value()).dtype == np.uint8:  # Packed rows have no gradient.
        return variable.replace(value=jax.lax.all_gather(shard, SHARD, axis=axis, tiled=True))
    return variable.replace(value=_gathered(axis, metadata["travels_in"], shard))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _gathered(axis: int, dtype: DTypeLike, shard: jax.Array) -> jax.Array:
    """Cast and gather an array. Its gradient is summed in fp32, where JAX's own rule would use `dtype`."""
    return jax.lax.all_gather(shard.astype(dtype), SHARD, axis=axis, tiled=True)


def _scattered(axis: int, dtype: DTypeLike, residuals: None, grad: jax.Array) -> tuple[jax.Array]:
    return (jax.lax.psum_scatter(grad.astype(np.float32), SHARD, scatter_dimension=axis, tiled=True),)


_gathered.defvjp(lambda axis, dtype, shard: (_gathered(axis, dtype, shard), None), _scattered)
