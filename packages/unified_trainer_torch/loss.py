"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified_trainer.engine.protocol import NO_TARGET, LossOutput

Head = Callable[[Tensor], Tensor]


def chunked_loss(
    x: Tensor, targets: Tensor, head: Head, head_weights: Sequence[Tensor], size: int
) -> LossOutput:
    """Return the mean cross-entropy of hidden states [tokens, width], `size` tokens' logits at a time."""
    trained = [weight for weight in head_weights if weight.requires_grad]
    total = _ChunkedLoss.apply(head, targets.long(), size, torch.is_grad_enabled(), x, *trained)
    count = (targets != NO_TARGET).sum()
    return LossOutput(total / count.clamp(min=1), count)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: Head, targets: Tensor, size: int, training: bool, x: Tensor, *weights: Tensor
    ) -> Tensor:
        total = x.new_zeros((), dtype=torch.float32)
        grad_states: list[Tensor] = []
        grad_weights: list[Tensor] = []
        for states, labels in zip(x.split(size), targets[:, None].split(size), strict=True):
            with torch.set_grad_enabled(training):
                logits = head(states := states.detach().requires_grad_(training))
            has_target, labels = labels != NO_TARGET, labels.clamp(min=0)
            log_probs = logits.detach().float()
            torch.log_softmax(
                log_probs, -1, out=log_probs
            )  # In place: such large blocks break up a CPU's heap.
            total -= log_probs.gather(1, labels).where(has_target, 0).sum()
            if not training:
                continue
            grad_logits = log_probs.exp_().scatter_add_(1, labels, log_probs.new_full(labels.shape, -1))
            with torch.autocast(x.device.type, enabled=False):
                # A token without a target comes only alone, in a batch that has none at all.
                grad_logits = (grad_logits * has_target if len(x) == 1 else grad_logits).to(logits.dtype)
                first, *others = torch.autograd.grad(logits, [states, *weights], grad_logits)
            grad_states.append(first)
            grad_weights = list(map(Tensor.add_, grad_weights, others)) if grad_weights else others
            del logits, log_probs, grad_logits, others
        if training:
            ctx.save_for_backward(torch.cat(grad_states), *grad_weights)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(gradient * grad for gradient in ctx.saved_tensors)
