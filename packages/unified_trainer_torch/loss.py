"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified_trainer.engine.protocol import NO_TARGET, LossOutput

Head = Callable[[Tensor], Tensor]


def chunked_loss(x: Tensor, targets: Tensor, head: Head, weights: Sequence[Tensor], size: int) -> LossOutput:
    """Of states [tokens, width]. `weights` are those of the head."""
    trained = [weight for weight in weights if weight.requires_grad]
    total = _Total.apply(head, targets.long(), size, torch.is_grad_enabled(), x, *trained)
    count = (targets != NO_TARGET).sum()
    return LossOutput(total / count.clamp(min=1), count)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: Head, targets: Tensor, size: int, training: bool, x: Tensor, *weights: Tensor
    ) -> Tensor:
        total = x.new_zeros((), dtype=torch.float32)
        of_states: list[Tensor] = []
        of_weights: list[Tensor] = []
        for states, labels in zip(x.split(size), targets[:, None].split(size), strict=True):
            with torch.set_grad_enabled(training):
                logits = head(states := states.detach().requires_grad_(training))
            counts, labels = labels != NO_TARGET, labels.clamp(min=0)
            logs = logits.detach().float()
            torch.log_softmax(logs, -1, out=logs)  # In place: such large blocks break up a CPU's heap.
            total -= logs.gather(1, labels).where(counts, 0).sum()
            if not training:
                continue
            errors = logs.exp_().scatter_add_(1, labels, logs.new_full(labels.shape, -1))
            with torch.autocast(x.device.type, enabled=False):
                # A place without a target comes only alone, in a batch that has none at all.
                errors = (errors * counts if len(x) == 1 else errors).to(logits.dtype)
                first, *others = torch.autograd.grad(logits, [states, *weights], errors)
            of_states.append(first)
            of_weights = list(map(Tensor.add_, of_weights, others)) if of_weights else others
            del logits, logs, errors, others
        if training:
            ctx.save_for_backward(torch.cat(of_states), *of_weights)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(gradient * grad for gradient in ctx.saved_tensors)
