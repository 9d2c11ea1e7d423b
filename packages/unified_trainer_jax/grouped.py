"""Products of rows that are sorted by expert, each with its expert's matrix.

A TPU has `ragged_dot` for that. Elsewhere XLA would multiply every row by every matrix, so a loop takes one
tile of one expert's rows at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer_jax import device
from unified_trainer_jax.few_rows import decoding_product
from unified_trainer_jax.frozen import Matrix
from unified_trainer_jax.ordering import zeros_after

CPU_TILE, GPU_TILE = 128, 1024
"""The most rows of a tile. A GPU needs more to outweigh the cost of a turn of the loop."""


class Groups(NamedTuple):
    experts: Array
    """Each row's expert, in ascending order."""
    sizes: Array
    """The number of each expert's rows."""


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_product(trains: bool, x: Array, matrices: Matrix, sizes: Array) -> Array:
    """Return each row of [rows, in] times its expert's matrix, which is widened only for that product."""
    return _product(x, matrices, sizes, axis=2, kind=device.device_info().kind)


def _forward(trains: bool, x: Array, matrices: Matrix, sizes: Array) -> tuple[Array, Any]:
    return grouped_product(trains, x, matrices, sizes), (x if trains else None, matrices, sizes)


def _backward(trains: bool, kept: Any, grad: Array) -> tuple[Array, Matrix | None, None]:
    (x, matrices, sizes), kind = kept, device.device_info().kind
    grad_matrices = Matrix(_outer(grad, x, sizes, kind=kind).astype(matrices.held.dtype)) if trains else None
    return _product(grad, matrices, sizes, axis=1, kind=kind), grad_matrices, None


grouped_product.defvjp(_forward, _backward)


def decoding_grouped_product(x: Array, matrices: Matrix, sizes: Array) -> Array:
    """Return each row times its expert's matrix, reading only the matrices of experts that have a row."""
    kind = device.device_info().kind
    if kind == "tpu":
        return _product(x, matrices, sizes, axis=2, kind=kind)

    def add(expert: Array, take: Any, is_own: Array, start: Array, y: Array) -> Array:
        product = decoding_product(take(x), replace(matrices, held=matrices.block(expert, 1).held[0]))
        return jax.lax.dynamic_update_slice_in_dim(y, jnp.where(is_own, product, take(y)), start, 0)

    return _over_tiles(add, jnp.zeros((len(x), matrices.shape[1]), x.dtype), len(x), sizes, kind)


@partial(jax.jit, static_argnames=("axis", "kind"))  # All layers then share one trace.
def _product(x: Array, matrices: Matrix, sizes: Array, *, axis: int, kind: str) -> Array:
    """Multiply along this axis of the matrices. Of packed ones, a tile decodes only its own."""
    if kind == "tpu":
        x, weights = matrices.cast_after(x, x.dtype, kind)
        return jax.lax.ragged_dot(x, weights.swapaxes(1, axis), sizes)
    if not matrices.format:
        x, weights = matrices.cast_after(x, x.dtype, kind)
        matrices = Matrix(weights)

    def add(expert: Array, take: Any, is_own: Array, start: Array, y: Array) -> Array:
        product = jnp.tensordot(take(x), matrices.block(expert, 1).cast(x.dtype)[0], (1, axis - 1))
        return jax.lax.dynamic_update_slice_in_dim(y, jnp.where(is_own, product, take(y)), start, 0)

    return _over_tiles(add, zeros_after(x, (len(x), matrices.shape[3 - axis]), x.dtype), len(x), sizes, kind)


@partial(jax.jit, static_argnames="kind")
def _outer(grad: Array, x: Array, sizes: Array, *, kind: str) -> Array:
    """Return each expert's `grad.T @ x`."""
    if kind == "tpu":
        by_group = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        return jax.lax.ragged_dot_general(grad, x, sizes, by_group, preferred_element_type=jnp.float32)

    def add(expert: Array, take: Any, is_own: Array, start: Array, sums: Array) -> Array:
        total = sums[expert] + jnp.where(is_own, take(grad), 0).T @ take(x)
        return jax.lax.dynamic_update_index_in_dim(sums, total, expert, 0)

    return _over_tiles(
        add, jnp.zeros((len(sizes), grad.shape[1], x.shape[1]), jnp.float32), len(x), sizes, kind
    )


def _over_tiles(add: Callable[..., Array], result: Array, rows: int, sizes: Array, kind: str) -> Array:
    """Pass the result through `add` for each tile. An expert's last may overlap the rows of others."""
    mean = max(1, rows // len(sizes))
    size = min(CPU_TILE if kind == "cpu" else GPU_TILE, 1 << (mean.bit_length() - 1))
    tiles, ends = -(-sizes // size), sizes.cumsum()
    last_tiles = tiles.cumsum()

    def add_tile(index: Array, result: Array) -> Array:
        expert = (last_tiles <= index).sum()
        first = ends[expert] - sizes[expert] + (index - last_tiles[expert] + tiles[expert]) * size
        start = jnp.minimum(first, rows - size)
        at = start + jnp.arange(size)[:, None]
        take = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        return add(expert, take, (first <= at) & (at < ends[expert]), start, result)

    return jax.lax.fori_loop(0, last_tiles[-1], add_tile, result)
