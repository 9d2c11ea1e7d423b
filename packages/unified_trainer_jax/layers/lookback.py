"""A recurrent layer's `Lookback`, as a pytree."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback
from unified_trainer.models.tuned_state import carry_initial_state

jax.tree_util.register_dataclass(
    Lookback, ["reset", "sources", "places", "predecessors"], ["take", "carry_initial"]
)


def build_lookback(context: BatchContext) -> Lookback:
    return Lookback.of(context, jnp, _take, _carry_initial)


def _carry_initial(inputs: Sequence[Array], initial: Array, reset: Array) -> tuple[Array, Array]:
    with jax.default_matmul_precision("highest"):
        widened = [x.astype(jnp.float32) for x in inputs]
        y, state = carry_initial_state(jnp, jax.lax.scan, widened, initial, reset)
    return y.astype(inputs[0].dtype), state


def _take(x: Array, indices: Array) -> Array:
    return jax.vmap(lambda row, own: row[own])(x, indices)
