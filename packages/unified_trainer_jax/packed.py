"""Decodes the rows of a packed matrix."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.models.packed import PackedFormat


def decode(format: PackedFormat, rows: Array, is_undefined: Array | bool = False) -> Array:
    """Return the weights of rows of bytes in fp32, or NaN if `is_undefined`, on which every step depends."""
    codes, *factors = format.split(jnp.where(is_undefined, jnp.uint8(255), rows))  # Ones make a scale NaN.
    scales, biases = (None if part is None else _numbers(format, part) for part in factors)
    return format.decode(jnp, codes, scales, biases, partial(_look_up, format.table))


def _numbers(format: PackedFormat, part: Array) -> Array:
    by_number = part.reshape(*part.shape[:-1], -1, format.scale_bytes)
    return jax.lax.bitcast_convert_type(by_number, jnp.dtype(format.scale_dtype)).astype(jnp.float32)


def _look_up(table: tuple[float, ...] | None, codes: Array) -> Array:
    return jnp.array(table, jnp.float32).at[codes].get(mode="promise_in_bounds")
