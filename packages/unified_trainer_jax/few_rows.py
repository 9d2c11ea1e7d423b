"""The products of decoding, whose few rows take as long as it takes to read the matrix.

They round otherwise than those of training, which therefore never uses them.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer_jax import device
from unified_trainer_jax.frozen import Matrix, frozen_product
from unified_trainer_jax.ordering import stored

CACHED_WEIGHTS = 2**20
"""The most weights that a CPU widens at a time. They stay in its cache, and never reach memory."""


@cache
def cpu_compiler_options() -> Mapping[str, str]:
    """Return the options with which a CPU widens a matrix within its product, if this XLA knows them."""
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}
    try:
        jax.jit(jnp.negative, compiler_options=options).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def decoding_product(x: Array, matrix: Matrix) -> Array:
    """Return `x @ matrix.T`, reading the matrix once and as it is held."""
    if device.device_info().kind != "cpu":
        return frozen_product(x, matrix)
    return cpu_product(x, matrix, CACHED_WEIGHTS).astype(x.dtype)


def sharded_product(x: Array, matrix: Matrix) -> Array:
    """Return `x @ matrix.T`, with each device widening its own shard. Blocks would gather the matrix."""
    x, weights = matrix.cast_after(x, x.dtype, device.device_info().kind)
    return x @ weights.T


@partial(jax.jit, static_argnums=2)  # All layers then share one trace.
def cpu_product(x: Array, matrix: Matrix, most: int) -> Array:
    """Return the product in fp32. A narrow matrix is taken in blocks of about `most` consecutive weights."""
    outputs, inputs = matrix.shape
    lines, blocks = len(matrix.held), -(-outputs * inputs // most)
    if blocks == 1 or not matrix.is_widened(x.dtype, "cpu"):
        return _whole_product(stored(x) if len(x) == 1 else x, matrix)
    size = min(lines, -(-lines // (16 * blocks)) * 16)

    def add_block(index: Array, y: Array) -> Array:
        start = jnp.minimum(index * size, lines - size)  # The last block may overlap the one before it.
        block = replace(matrix, held=Matrix(matrix.held).block(start, size).held)
        if not matrix.is_transposed:
            return jax.lax.dynamic_update_slice_in_dim(y, _whole_product(x, block).T, start, 0)
        is_new = start + jnp.arange(size) >= index * size
        part = jnp.where(is_new, jax.lax.dynamic_slice_in_dim(x, start, size, 1), 0)
        return y + _whole_product(part, block)

    # In either layout, a block's weights lie side by side, and so do the results that it writes.
    zeros = jnp.zeros((len(x), outputs) if matrix.is_transposed else (outputs, len(x)), jnp.float32)
    y = jax.lax.fori_loop(0, -(-lines // size), add_block, zeros)
    return y if matrix.is_transposed else y.T


def _whole_product(x: Array, matrix: Matrix) -> Array:
    """Multiply in the order in which XLA reads the matrix without rearranging it."""
    x, weights = x.astype(jnp.float32), matrix.cast(x.dtype).astype(jnp.float32)
    if matrix.is_transposed:
        return x @ weights.T
    if len(x) == 1 and not matrix.format:
        return x @ weights.T  # This becomes one loop, which widens each weight in a register.
    return jax.lax.optimization_barrier(jnp.tensordot(weights, x.T, (1, 0))).T  # Or XLA would swap them back.
