"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from typing import Any

import mlx.core as mx

from unified_trainer.engine.protocol import NO_TARGET, LossOutput
from unified_trainer.models.forward import capped
from unified_trainer_mlx.frozen import upcast


def chunked_loss(
    x: mx.array,
    targets: mx.array,
    matrix: mx.array,
    size: int,
    *,
    training: bool,
    head_trains: bool,
    cap: float | None = None,
) -> LossOutput:
    """Return the mean cross-entropy of hidden states [tokens, width] under a head [ids, width].

    It computes in the dtype of `x`, `size` tokens at a time. `training` prepares the gradients too.
    """
    states = mx.stop_gradient(x)
    head, total = upcast(mx.stop_gradient(matrix), states), mx.array(0.0)
    grad_states: list[mx.array] = []
    grad_head: Any = None
    for start in range(0, len(targets), size):
        # Left lazy, all chunks could be in memory at once.
        earlier = [total, *grad_states[-1:]] if grad_head is None else [total, grad_states[-1], grad_head]
        chunk: Any = mx.depends(states[start : start + size], earlier)
        labels = targets[start : start + size, None]
        has_target, labels = mx.not_equal(labels, NO_TARGET), mx.maximum(labels, 0)
        logits = capped(mx, (chunk @ head.T).astype(mx.float32), cap)
        # One pass of exponentials serves the loss and its gradient: they are slow on a CPU.
        probs, best = mx.softmax(logits, -1), logits.argmax(-1, keepdims=True)
        log_sum = mx.take_along_axis(logits, best, 1) - mx.log(mx.take_along_axis(probs, best, 1))
        total += mx.where(has_target, log_sum - mx.take_along_axis(logits, labels, 1), 0).sum()
        if training:
            missed = mx.take_along_axis(probs, labels, 1) - 1
            grad_logits = mx.put_along_axis(probs, labels, missed, 1)
            grad_logits = (grad_logits * (1 - (logits / cap).square()) if cap else grad_logits).astype(
                x.dtype
            )
            grad_states.append((grad_logits @ head) * has_target)
            if head_trains:
                more = (grad_logits.T @ (chunk * has_target)).astype(mx.float32)
                grad_head = more if grad_head is None else grad_head + more
    if training:
        total += _with_gradient(x, mx.concatenate(grad_states))
        total += 0 if grad_head is None else _with_gradient(matrix, grad_head)
    count = mx.not_equal(targets, NO_TARGET).sum()
    return LossOutput(total / mx.maximum(count, 1), count)


def _with_gradient(x: mx.array, gradient: mx.array) -> mx.array:
    """Return a zero whose gradient with respect to `x` is the given one."""
    zero: Any = mx.custom_function(lambda _x: mx.array(0.0))
    zero.vjp(lambda _x, grad, _zero: (gradient * grad).astype(x.dtype))
    return zero(x)
