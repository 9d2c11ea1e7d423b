"""A recurrent layer's `Lookback`, as a pytree."""

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback

jax.tree_util.register_dataclass(Lookback, ["reset", "sources", "places", "predecessors"], ["take"])


def build_lookback(context: BatchContext) -> Lookback:
    return Lookback.of(context, jnp, _take)


def _take(x: Array, indices: Array) -> Array:
    return jax.vmap(lambda row, own: row[own])(x, indices)
