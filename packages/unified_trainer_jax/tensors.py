"""Arrays between the host and their devices. A typed random key crosses as its integers."""

import math
import mmap
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.utils.errors import InputError

Tensors = dict[str, jax.Array]

_LARGE_ELEMENTS = 2**18


def is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_numbers(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value) else value


def spec_of(value: Any) -> TensorSpec:
    plain = jax.eval_shape(as_numbers, value) if is_key(value) else value
    return TensorSpec(tuple(plain.shape), plain.dtype.name)


def at_least_fp32(dtype: Any) -> Any:
    """Return the dtype, or fp32 if that has more bits."""
    return jnp.promote_types(dtype, jnp.float32) if jnp.dtype(dtype).itemsize > 1 else jnp.dtype("float32")


def to_host(value: Any) -> Array:
    """Return a copy on the host. If the array spans processes, all of them must ask for it."""
    if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        value = multihost_utils.process_allgather(as_numbers(value), tiled=True)
    return np.array(as_numbers(value) if isinstance(value, jax.Array) else value)


def placed_like(value: Array, old: Any) -> Any:
    """Return the value with the dtype and on the devices of `old`."""
    value, dtype = np.asarray(value), np.dtype(np.uint32 if is_key(old) else old.dtype)

    def shard(index: Any) -> Array:
        """Copy a shard. On a CPU the device array may share memory with it, which a step would overwrite."""
        return np.array(value[index], dtype, order="C")

    if getattr(old, "committed", False):
        new = jax.make_array_from_callback(value.shape, as_numbers(old).sharding, shard, dtype)
    else:
        new = jax.device_put(shard(...))
    return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key(old) else new


def is_large(value: Any) -> bool:
    return value.size >= _LARGE_ELEMENTS and not is_key(value)


def in_own_pages(like: Any, value: Array | None = None) -> jax.Array:
    """Return a copy of the value, or zeros, with the shape and dtype of `like`, for a CPU to read only.

    JAX takes such aligned memory without a second copy. Zeros take none, and leave no hole in the heap.
    """
    pages = mmap.mmap(-1, math.prod(like.shape) * like.dtype.itemsize, access=mmap.ACCESS_COPY)
    array = np.frombuffer(pages, like.dtype).reshape(like.shape)
    if value is not None:
        array[...] = value
    return jax.device_put(array)


def zeros_like(tree: Any, shardings: Any = None) -> Any:
    """Return zeros of these shapes, of which each device allocates only its own shard."""
    options = {"out_shardings": shardings} if shardings else {}
    return jax.jit(lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree), **options)()


def mesh_of(tensors: Mapping[str, Any]) -> Mesh | None:
    shardings = (getattr(tensor, "sharding", None) for tensor in tensors.values())
    named = (sharding for sharding in shardings if isinstance(sharding, NamedSharding))
    meshes = {sharding.mesh for sharding in named if isinstance(sharding.mesh, Mesh)}
    if len(meshes) > 1:
        raise InputError(f"The model's arrays lie on {len(meshes)} meshes: {meshes}. Put them on one.")
    return meshes.pop() if meshes else None


def on_mesh(tree: Any, mesh: Mesh | None) -> Any:
    """Replicate the arrays that do not lie on the mesh yet."""

    def place(value: Any) -> Any:
        if mesh is None or isinstance(getattr(value, "sharding", None), NamedSharding):
            return value
        return jax.device_put(
            value if is_key(value) else np.asarray(value), NamedSharding(mesh, PartitionSpec())
        )

    return jax.tree.map(place, tree)


@jax.jit
def _copied(tree: Any) -> Any:
    return jax.tree.map(lambda value: value.copy() if is_key(value) else jnp.array(value, value.dtype), tree)


def copied(tree: Any, mesh: Mesh | None = None) -> Any:
    """Return copies with buffers of their own, which a step may donate."""
    tree = on_mesh(tree, mesh)
    if mesh is None:
        return _copied(tree)
    return jax.device_put(_copied(tree), jax.tree.map(lambda value: value.sharding, tree))
