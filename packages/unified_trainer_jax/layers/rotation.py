"""Rotary position embeddings."""

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.models.forward import BatchContext
from unified_trainer.models.rope import Rope
from unified_trainer_jax.layers.base import position_ids

Rotation = tuple[Array, Array]
"""Cosines and sines, as [rows or 1, tokens, 1, rotated channels / 2]."""


def build_rotation(context: BatchContext, rope: Rope) -> Rotation:
    positions = position_ids(context)
    # Where it can, make constants: XLA would compute these again inside each operation that reads them.
    with jax.ensure_compile_time_eval():
        angles = positions[..., None, None].astype(jnp.float32) * rope.frequencies()
        return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude


def rotate(x: Array, rotation: Rotation | None) -> Array:
    if rotation is None:
        return x
    cos, sin = rotation
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(x.dtype)
