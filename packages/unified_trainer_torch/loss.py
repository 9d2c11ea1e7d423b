"""Cross-entropy in chunks. Each chunk's gradients are taken at once, so its logits are needed only once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified_trainer.engine.protocol import NO_TARGET, LossOutput

Head = Callable[[Tensor], Tensor]
CrossEntropy = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]
"""Takes logits and labels [tokens, 1], and gives the summed loss and, if asked, the logits' gradient."""


def cross_entropy_in_place(logits: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor | None]:
    """Compute a `CrossEntropy` over the logits, since further blocks of that size break up a CPU's heap."""
    has_target, labels = labels != NO_TARGET, labels.clamp(min=0)
    log_probs = logits.float()
    torch.log_softmax(log_probs, -1, out=log_probs)
    total = -log_probs.gather(1, labels).where(has_target, 0).sum()
    if not training:
        return total, None
    gradient = log_probs.exp_().scatter_add_(1, labels, log_probs.new_full(labels.shape, -1))
    if not (labels.is_cpu and has_target.all()):  # Only a CPU can tell without waiting.
        gradient *= has_target
    return total, gradient.to(logits.dtype)


def cross_entropy(logits: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor | None]:
    """Compute a `CrossEntropy` by formulas that `torch.compile` fuses, so that no fp32 logits exist."""
    has_target = labels != NO_TARGET
    log_sum = logits.float().logsumexp(-1, keepdim=True)
    total = (log_sum - logits.gather(1, labels.clamp(min=0))).where(has_target, 0).sum()
    if not training:
        return total, None
    is_label = torch.arange(logits.shape[1], device=labels.device) == labels
    return total, ((logits - log_sum).exp() - is_label.float()).where(has_target, 0).to(logits.dtype)


def compile_cross_entropy() -> CrossEntropy:
    """Compile `cross_entropy` for any number of tokens.

    Left to itself, torch would first build a program for one number. That rounds differently, and a continued
    run would take it at another step than an unbroken one.
    """
    program = torch.compile(cross_entropy, dynamic=False)

    def formula(logits: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor | None]:
        for tensor in (logits, labels):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return program(logits, labels, training)

    return formula


def chunked_loss(
    x: Tensor,
    targets: Tensor,
    head: Head,
    head_weights: Sequence[Tensor],
    size: int,
    formula: CrossEntropy = cross_entropy_in_place,
) -> LossOutput:
    """Return the mean cross-entropy of hidden states [tokens, width], `size` tokens' logits at a time."""
    trained = [weight for weight in head_weights if weight.requires_grad]
    total = _ChunkedLoss.apply(head, formula, targets.long(), size, torch.is_grad_enabled(), x, *trained)
    count = (targets != NO_TARGET).sum()
    return LossOutput(total / count.clamp(min=1), count)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        head: Head,
        formula: CrossEntropy,
        targets: Tensor,
        size: int,
        training: bool,
        x: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        total = x.new_zeros((), dtype=torch.float32)
        grad_states: list[Tensor] = []
        grad_weights: list[Tensor] = []
        for states, labels in zip(x.split(size), targets[:, None].split(size), strict=True):
            with torch.set_grad_enabled(training):
                logits = head(states := states.detach().requires_grad_(training))
            loss, grad_logits = formula(logits.detach(), labels, training)
            total += loss
            if not training:
                continue
            with torch.autocast(x.device.type, enabled=False):
                first, *others = torch.autograd.grad(logits, [states, *weights], grad_logits)
            grad_states.append(first)
            grad_weights = list(map(Tensor.add_, grad_weights, others)) if grad_weights else others
            del logits, grad_logits, others
        if training:
            grad_x = torch.cat(grad_states) if len(grad_states) > 1 else grad_states[0]
            ctx.save_for_backward(grad_x, *grad_weights)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, None, *(gradient * grad for gradient in ctx.saved_tensors)
