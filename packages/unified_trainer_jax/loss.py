"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.engine.protocol import NO_TARGET, LossOutput
from unified_trainer.models.forward import capped
from unified_trainer_jax import device
from unified_trainer_jax.frozen import Matrix, product


class RowChange(NamedTuple):
    """What is added to some rows of a frozen head."""

    ids: Array
    rows: Array


def _times(x: Array, head: Matrix | Array, axis: int) -> Array:
    """Multiply along this axis of a head as it is held, or of one that has been cast already."""
    if isinstance(head, Matrix):
        return product(x, head, axis=axis, kind=device.device_info().kind)
    return jnp.tensordot(x, head, (1, axis))


def with_change(logits: Array, x: Array, change: RowChange | None) -> Array:
    """Return the logits of `x` under a frozen head, with what the rows that train add."""
    return logits if change is None else logits.at[:, change.ids].add(x @ change.rows.astype(x.dtype).T)


def chunked_loss(
    x: Array,
    labels: Array,
    matrix: Matrix,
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
    if trains:
        matrix = Matrix(matrix.cast(matrix.held.dtype))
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
    matrix: Matrix,
    change: RowChange | None,
    x: Array,
    labels: Array,
) -> tuple[Array, Any]:
    head: Matrix | Array = matrix
    kind = device.device_info().kind
    if trains or matrix.block_rows(dtype, kind) == matrix.shape[0]:  # Or each product widens it in blocks.
        x, head = matrix.cast_after(x, dtype, kind)

    def add(index: Any, sums: Any) -> Any:
        total, (grad_matrix, grad_rows, grad_states) = sums
        states, targets = x[index].astype(dtype), labels[index][:, None]
        logits = capped(jnp, with_change(_times(states, head, 1), states, change).astype(jnp.float32), cap)
        log_probs = jax.nn.log_softmax(logits)
        has_target, is_target = targets != NO_TARGET, targets == jnp.arange(head.shape[0])
        total -= jnp.where(has_target, jnp.take_along_axis(log_probs, jnp.maximum(targets, 0), 1), 0).sum()
        grad_logits = jnp.where(has_target, jnp.exp(log_probs) - is_target, 0)
        grad_logits = (grad_logits * (1 - (logits / cap) ** 2) if cap else grad_logits).astype(dtype)
        grad_matrix = grad_matrix + grad_logits.T @ states if trains else None
        grad_x = _times(grad_logits, head, 0)
        if change is not None:
            grad_x += grad_logits[:, change.ids] @ change.rows.astype(dtype)
            grad_rows += grad_logits[:, change.ids].T @ states
        return total, (grad_matrix, grad_rows, grad_states.at[index].set(grad_x.astype(x.dtype)))

    trained = matrix.held if trains else None, None if change is None else change.rows, x
    zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, trained)
    if len(x) == 1:
        return add(0, zeros)
    return jax.lax.fori_loop(0, (labels[:, 0] != NO_TARGET).sum(), add, zeros)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _total(
    dtype: Any,
    trains: bool,
    cap: float | None,
    matrix: Matrix,
    change: RowChange | None,
    x: Array,
    labels: Array,
) -> Array:
    return _loss_and_gradients(dtype, False, cap, matrix, change, x, labels)[0]


def _backward(dtype: Any, trains: bool, cap: float | None, gradients: Any, grad: Array) -> Any:
    matrix, rows, x = jax.tree.map(grad.__mul__, gradients)
    change = None if rows is None else RowChange(None, rows)  # type: ignore[arg-type]
    return Matrix(matrix) if trains else None, change, x, None


_total.defvjp(_loss_and_gradients, _backward)
