"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.engine.protocol import NO_TARGET, LossOutput
from unified_trainer.models.forward import capped
from unified_trainer_jax.frozen import cast_after


class RowChange(NamedTuple):
    """What is added to some rows of a frozen head."""

    ids: Array
    rows: Array


def logits_of(x: Array, head: Array, change: RowChange | None) -> Array:
    logits = x @ head.T
    return logits if change is None else logits.at[:, change.ids].add(x @ change.rows.astype(x.dtype).T)


def chunked_loss(
    x: Array,
    labels: Array,
    matrix: Array,
    dtype: Any,
    size: int,
    *,
    trains: bool,
    cap: float | None = None,
    change: RowChange | None = None,
) -> LossOutput:
    """Return the mean cross-entropy of hidden states [tokens, width] under a head [ids, width].

    It takes `size` tokens at a time. The targets are moved to the front, and the loop ends after the last.
    """
    count, size = (labels != NO_TARGET).sum(), min(size, len(labels))
    if size < len(labels):
        [indices] = jnp.nonzero(labels != NO_TARGET, size=len(labels) + -len(labels) % size)
        x, labels = x[indices], jnp.where(jnp.arange(len(indices)) < count, labels[indices], NO_TARGET)
    chunks = x.reshape(-1, size, x.shape[-1]), labels.reshape(-1, size)
    return LossOutput(_total(dtype, trains, cap, matrix, change, *chunks) / jnp.maximum(count, 1), count)


def _loss_and_gradients(
    dtype: Any,
    trains: bool,
    cap: float | None,
    matrix: Array,
    change: RowChange | None,
    x: Array,
    labels: Array,
) -> tuple[Array, Any]:
    x, head = cast_after(x, matrix, dtype)

    def add(index: Any, sums: Any) -> Any:
        total, (grad_matrix, grad_rows, grad_states) = sums
        states, targets = x[index].astype(dtype), labels[index][:, None]
        logits = capped(jnp, logits_of(states, head, change).astype(jnp.float32), cap)
        log_probs = jax.nn.log_softmax(logits)
        has_target, is_target = targets != NO_TARGET, targets == jnp.arange(len(head))
        total -= jnp.where(has_target, jnp.take_along_axis(log_probs, jnp.maximum(targets, 0), 1), 0).sum()
        grad_logits = jnp.where(has_target, jnp.exp(log_probs) - is_target, 0)
        grad_logits = (grad_logits * (1 - (logits / cap) ** 2) if cap else grad_logits).astype(dtype)
        grad_matrix = grad_matrix + grad_logits.T @ states if trains else None
        grad_x = grad_logits @ head
        if change is not None:
            grad_x += grad_logits[:, change.ids] @ change.rows.astype(dtype)
            grad_rows += grad_logits[:, change.ids].T @ states
        return total, (grad_matrix, grad_rows, grad_states.at[index].set(grad_x.astype(x.dtype)))

    trained = matrix if trains else None, None if change is None else change.rows, x
    zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, trained)
    if len(x) == 1:
        return add(0, zeros)
    return jax.lax.fori_loop(0, (labels[:, 0] != NO_TARGET).sum(), add, zeros)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _total(
    dtype: Any,
    trains: bool,
    cap: float | None,
    matrix: Array,
    change: RowChange | None,
    x: Array,
    labels: Array,
) -> Array:
    return _loss_and_gradients(dtype, False, cap, matrix, change, x, labels)[0]


def _backward(dtype: Any, trains: bool, cap: float | None, gradients: Any, grad: Array) -> Any:
    matrix, rows, x = jax.tree.map(grad.__mul__, gradients)
    return matrix, None if rows is None else RowChange(None, rows), x, None  # type: ignore[arg-type]


_total.defvjp(_loss_and_gradients, _backward)
