"""`log_softmax` and `take` for objectives. A target's log-probability needs only two chunks of memory.

torch's own operators would need four, each of which leaves a hole in a CPU's heap; see `buffers`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from unified_trainer_torch.buffers import empty


def log_softmax(logits: Tensor) -> Tensor:
    """Return the log-probabilities over the last axis. They remember their logits, for `take`."""
    log_probs = _LogSoftmax.apply(logits)
    vars(log_probs)["logits"] = logits
    return log_probs


def take(x: Tensor, columns: Tensor) -> Tensor:
    """Return one value of each row. That of a `log_softmax` passes its gradient straight to the logits."""
    if (logits := vars(x).get("logits")) is None:
        return x.gather(1, columns[:, None])[:, 0]
    return _TakenLogProb.apply(logits, x.detach(), columns[:, None])[:, 0]


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(log_probs := torch.log_softmax(logits, -1, out=empty(logits)))
        return log_probs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        [log_probs] = ctx.saved_tensors
        return _scaled_probabilities(log_probs, -grad.sum(-1, keepdim=True)).add_(grad)


class _TakenLogProb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, log_probs: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(log_probs, columns)
        return log_probs.gather(1, columns)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        log_probs, columns = ctx.saved_tensors
        return _scaled_probabilities(log_probs, -grad).scatter_add_(1, columns, grad), None, None


def _scaled_probabilities(log_probs: Tensor, factors: Tensor) -> Tensor:
    return torch.exp(log_probs, out=empty(log_probs)).mul_(factors)
