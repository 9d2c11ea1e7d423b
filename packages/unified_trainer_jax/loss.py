"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.engine.protocol import NO_TARGET, LossOutput


def chunked_loss(
    x: Array, labels: Array, matrix: Array, dtype: Any, size: int, *, trains: bool
) -> LossOutput:
    """Of states [tokens, width], with a head [ids, width] that `trains` or not.

    The targets are moved to the front, and the loop ends after the last.
    """
    count, size = (labels != NO_TARGET).sum(), min(size, len(labels))
    if size < len(labels):
        [places] = jnp.nonzero(labels != NO_TARGET, size=len(labels) + -len(labels) % size)
        x, labels = x[places], jnp.where(jnp.arange(len(places)) < count, labels[places], NO_TARGET)
    chunks = x.reshape(-1, size, x.shape[-1]), labels.reshape(-1, size)
    return LossOutput(_total(dtype, trains, matrix, *chunks) / jnp.maximum(count, 1), count)


def _walk(dtype: Any, trains: bool, matrix: Array, x: Array, labels: Array) -> tuple[Array, Any]:
    head = matrix.astype(dtype)

    def add(index: Any, sums: Any) -> Any:
        total, (of_matrix, of_states) = sums
        states, targets = x[index].astype(dtype), labels[index][:, None]
        logs = jax.nn.log_softmax((states @ head.T).astype(jnp.float32))
        counts, is_target = targets != NO_TARGET, targets == jnp.arange(len(head))
        total -= jnp.where(counts, jnp.take_along_axis(logs, jnp.maximum(targets, 0), 1), 0).sum()
        errors = jnp.where(counts, jnp.exp(logs) - is_target, 0).astype(dtype)
        of_matrix = of_matrix + errors.T @ states if trains else None
        return total, (of_matrix, of_states.at[index].set((errors @ head).astype(x.dtype)))

    zeros = jnp.float32(0), (jnp.zeros_like(matrix) if trains else None, jnp.zeros_like(x))
    if len(x) == 1:
        return add(0, zeros)
    return jax.lax.fori_loop(0, (labels[:, 0] != NO_TARGET).sum(), add, zeros)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _total(dtype: Any, trains: bool, matrix: Array, x: Array, labels: Array) -> Array:
    return _walk(dtype, False, matrix, x, labels)[0]


_total.defvjp(_walk, lambda dtype, trains, gradients, grad: (*jax.tree.map(grad.__mul__, gradients), None))
