"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.engine.protocol import NO_TARGET, LossOutput
from unified_trainer.models.forward import capped
from unified_trainer_jax.frozen import cast_after


def chunked_loss(
    x: Array, labels: Array, matrix: Array, dtype: Any, size: int, *, trains: bool, cap: float | None = None
) -> LossOutput:
    """Return the mean cross-entropy of hidden states [tokens, width] under a head [ids, width].

    It takes `size` tokens at a time. The targets are moved to the front, and the loop ends after the last.
    """
    count, size = (labels != NO_TARGET).sum(), min(size, len(labels))
    if size < len(labels):
        [indices] = jnp.nonzero(labels != NO_TARGET, size=len(labels) + -len(labels) % size)
        x, labels = x[indices], jnp.where(jnp.arange(len(indices)) < count, labels[indices], NO_TARGET)
    chunks = x.reshape(-1, size, x.shape[-1]), labels.reshape(-1, size)
    return LossOutput(_total(dtype, trains, cap, matrix, *chunks) / jnp.maximum(count, 1), count)


def _loss_and_gradients(
    dtype: Any, trains: bool, cap: float | None, matrix: Array, x: Array, labels: Array
) -> tuple[Array, Any]:
    x, head = cast_after(x, matrix, dtype)

    def add(index: Any, sums: Any) -> Any:
        total, (grad_matrix, grad_states) = sums
        states, targets = x[index].astype(dtype), labels[index][:, None]
        logits = capped(jnp, (states @ head.T).astype(jnp.float32), cap)
        log_probs = jax.nn.log_softmax(logits)
        has_target, is_target = targets != NO_TARGET, targets == jnp.arange(len(head))
        total -= jnp.where(has_target, jnp.take_along_axis(log_probs, jnp.maximum(targets, 0), 1), 0).sum()
        grad_logits = jnp.where(has_target, jnp.exp(log_probs) - is_target, 0)
        grad_logits = (grad_logits * (1 - (logits / cap) ** 2) if cap else grad_logits).astype(dtype)
        grad_matrix = grad_matrix + grad_logits.T @ states if trains else None
        return total, (grad_matrix, grad_states.at[index].set((grad_logits @ head).astype(x.dtype)))

    zeros = jnp.float32(0), (jnp.zeros_like(matrix) if trains else None, jnp.zeros_like(x))
    if len(x) == 1:
        return add(0, zeros)
    return jax.lax.fori_loop(0, (labels[:, 0] != NO_TARGET).sum(), add, zeros)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _total(dtype: Any, trains: bool, cap: float | None, matrix: Array, x: Array, labels: Array) -> Array:
    return _loss_and_gradients(dtype, False, cap, matrix, x, labels)[0]


_total.defvjp(
    _loss_and_gradients,
    lambda dtype, trains, cap, gradients, grad: (*jax.tree.map(grad.__mul__, gradients), None),
)
