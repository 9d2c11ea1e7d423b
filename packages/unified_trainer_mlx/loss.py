"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from unified_trainer.engine.protocol import NO_TARGET, LossOutput
from unified_trainer.models.forward import capped
from unified_trainer_mlx.frozen import for_many_products, product
from unified_trainer_mlx.packed import Matrix


class RowChange(NamedTuple):
    """What is added to some rows of a frozen head."""

    ids: mx.array
    rows: mx.array


def with_change(logits: mx.array, x: mx.array, change: RowChange | None) -> mx.array:
    """Return the logits that a frozen head gave for `x`, as the changed head would give them."""
    return logits if change is None else logits.at[:, change.ids].add(x @ change.rows.astype(x.dtype).T)


def chunked_loss(
    x: mx.array,
    targets: mx.array,
    matrix: Matrix,
    size: int,
    *,
    training: bool,
    head_trains: bool,
    cap: float | None = None,
    change: RowChange | None = None,
) -> LossOutput:
    """Return the mean cross-entropy of hidden states [tokens, width] under a head [ids, width].

    It computes in the dtype of `x`, `size` tokens at a time. `training` prepares the gradients too.
    """
    states = mx.stop_gradient(x)
    trained = matrix if head_trains and isinstance(matrix, mx.array) else None
    head = for_many_products(matrix, states) if trained is None else mx.stop_gradient(trained).astype(x.dtype)
    total = mx.array(0.0)
    fixed = change and RowChange(change.ids, mx.stop_gradient(change.rows).astype(x.dtype))
    grad_states: list[mx.array] = []
    grad_head: Any = None  # That of the changed rows, if the head has such
    for start in range(0, len(targets), size):
        # Left lazy, all chunks could be in memory at once.
        earlier = [total, *grad_states[-1:]] if grad_head is None else [total, grad_states[-1], grad_head]
        chunk: Any = mx.depends(states[start : start + size], earlier)
        labels = targets[start : start + size, None]
        has_target, labels = mx.not_equal(labels, NO_TARGET), mx.maximum(labels, 0)
        logits = capped(mx, with_change(product(chunk, head), chunk, fixed).astype(mx.float32), cap)
        # One pass of exponentials serves the loss and its gradient: they are slow on a CPU.
        probs, best = mx.softmax(logits, -1), logits.argmax(-1, keepdims=True)
        # There, the softmax's sum also loses the small terms of a large vocabulary. A product keeps them.
        probs /= probs @ mx.ones((len(head), 1))
        log_sum = mx.take_along_axis(logits, best, 1) - mx.log(mx.take_along_axis(probs, best, 1))
        total += mx.where(has_target, log_sum - mx.take_along_axis(logits, labels, 1), 0).sum()
        if training:
            missed = mx.take_along_axis(probs, labels, 1) - 1
            grad_logits = mx.put_along_axis(probs, labels, missed, 1)
            grad_logits = (grad_logits * (1 - (logits / cap).square()) if cap else grad_logits).astype(
                x.dtype
            )
            grad_x = product(grad_logits, head, backward=True)
            if fixed:
                grad_logits = grad_logits[:, fixed.ids]
                grad_x += grad_logits @ fixed.rows
            grad_states.append(grad_x * has_target)
            if head_trains or fixed:
                more = (grad_logits.T @ (chunk * has_target)).astype(mx.float32)
                grad_head = more if grad_head is None else grad_head + more
    if training:
        total += _with_gradient(x, mx.concatenate(grad_states))
        if (weights := change.rows if change else trained) is not None and grad_head is not None:
            total += _with_gradient(weights, grad_head)
    count = mx.not_equal(targets, NO_TARGET).sum()
    return LossOutput(total / mx.maximum(count, 1), count)


def with_backward(
    value: mx.array, inputs: Sequence[mx.array], backward: Callable[[mx.array], Sequence[mx.array]]
) -> mx.array:
    """Return `value` as a function of `inputs` alone. `backward` turns its gradient into theirs."""

    def vjp(_inputs: Any, grad: mx.array, _value: mx.array) -> tuple[mx.array, ...]:
        return tuple(one.astype(x.dtype) for one, x in zip(backward(grad), inputs, strict=True))

    function: Any = mx.custom_function(lambda *_inputs: mx.stop_gradient(value))
    function.vjp(vjp)
    return function(*inputs)


def _with_gradient(x: mx.array, gradient: mx.array) -> mx.array:
    """Return a zero whose gradient with respect to `x` is the given one."""
    return with_backward(mx.array(0.0), [x], lambda grad: [gradient * grad])
