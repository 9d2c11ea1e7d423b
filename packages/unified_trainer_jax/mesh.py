"""The devices of a run as a mesh, and the arrays that lie on it."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from unified_trainer.engine.recipe import Recipe
from unified_trainer.utils.errors import InputError
from unified_trainer_jax.distributed import gather_numbers

AXIS = "data"
REPLICATED, ROWS = PartitionSpec(), PartitionSpec(AXIS)


def mesh_for(recipe: Recipe) -> Mesh:
    if not recipe.jit_compile:
        raise InputError("`training.jit_compile` is false, but JAX needs it on several devices. Remove it.")
    processes = gather_numbers(recipe.assignment.first, jax.process_index())
    by_process = (jax.local_devices(process)[: recipe.assignment.local] for process in processes)
    return Mesh(np.array([device for devices in by_process for device in devices]), (AXIS,))


def by_rows(tree: Any, mesh: Mesh) -> Any:
    """Return global arrays, sharded by rows, to which this process gives the rows in `tree`."""
    sharding = NamedSharding(mesh, ROWS)
    return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(sharding, rows), tree)


def all_gather(variable: Any) -> Any:
    """Gather the shards of a variable that is `cut_along` an axis. Call it within `shard_map`."""
    if (axis := variable.get_metadata().get("cut_along")) is None:
        return variable
    gathered = jax.lax.all_gather(variable.get_value(), AXIS, axis=axis, tiled=True)
    return variable.replace(value=gathered)
