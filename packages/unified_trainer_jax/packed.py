"""Decodes the rows of a packed matrix."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models.packed import PackedFormat

_SMALL_TABLE = 16


def decode(format: PackedFormat, rows: Array) -> Array:
    """Return the weights of rows of bytes, in fp32."""
    codes, *factors = format.split(rows)
    scales, biases = (x if x is None else _view(x, format.scale_dtype).astype(jnp.float32) for x in factors)
    if format.bits not in (2, 4):
        return format.decode(jnp, codes, scales, biases, partial(_look_up, format.table))
    # Shifting a word by several amounts is one vector instruction, unlike interleaving the parts of bytes.
    codes = _view(codes, jnp.int32)[..., None] >> jnp.arange(0, 32, format.bits) & (1 << format.bits) - 1
    codes = codes.reshape(*rows.shape[:-1], -1)
    return replace(format, bits=8).decode(jnp, codes, scales, biases, partial(_look_up, format.table))


def _view(part: Array, dtype: DTypeLike) -> Array:
    by_number = part.reshape(*part.shape[:-1], -1, jnp.dtype(dtype).itemsize)
    return jax.lax.bitcast_convert_type(by_number, jnp.dtype(dtype))


def _look_up(table: Any, codes: Array) -> Array:
    """Return the codes' values. Each bit halves a small table, which is faster than a gather."""
    if len(table) > _SMALL_TABLE:
        return jnp.array(table, jnp.float32).at[codes].get(mode="promise_in_bounds")
    values, bit = [jnp.full(codes.shape, value, jnp.float32) for value in table], 1
    while len(values) > 1:
        values = list(map(partial(jax.lax.select, codes & bit != 0), values[1::2], values[::2]))
        bit *= 2
    return values[0]
