"""Makes XLA compute a value late, where it would compute it early and keep it.

On an accelerator, an optimisation barrier does that. A CPU's compiler drops barriers before it schedules.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from unified_trainer_jax import device


def after(earlier: Array, x: Array) -> Array:
    """Return `x` through a choice that waits for `earlier`, and changes only what would be NaN anyway."""
    first = jax.lax.stop_gradient(earlier[(0,) * earlier.ndim])
    if x.dtype == jnp.uint8:  # Bytes of ones are NaN as the scales of packed rows.
        return jnp.where(jnp.isnan(first), jnp.uint8(255), x)
    return jnp.where(jnp.isnan(first), first.astype(x.dtype), x)


def zeros_after(earlier: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros for a loop to fill. Plain ones would exist for all layers from the start of a step."""
    return after(earlier, jnp.zeros(shape, dtype))


def stored(x: Array) -> Array:
    """Return `x` from memory, where a CPU would compute it again inside the loop that reads it.

    It passes through a loop that XLA cannot remove, and that changes only what would be NaN anyway.
    """
    turns = jnp.isnan(x[(0,) * x.ndim]).astype(jnp.int32)
    return jax.lax.fori_loop(0, turns, lambda _, x: -x, x)


def checkpoint(run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run(x, others, constants)`, which its backward pass computes again.

    The first of its results is an array. Nothing in `constants` gets a gradient.
    """
    if device.device_info().kind != "cpu":
        return jax.checkpoint(run)

    def backward(inputs: Any, grads: Any) -> Any:
        x, others, constants = inputs
        _, differentiate = jax.vjp(lambda *pair: run(*pair, constants), after(grads[0], x), others)
        return *differentiate(grads), None

    checkpointed = jax.custom_vjp(run)
    checkpointed.defvjp(lambda *inputs: (run(*inputs), inputs), backward)
    return checkpointed
