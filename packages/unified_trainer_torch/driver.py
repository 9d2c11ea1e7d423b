"""How a step reaches torch: directly, through `DistributedDataParallel`, or through Lightning."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from unified_trainer.engine.protocol import LossOutput
from unified_trainer.engine.update_rule import Scalar

LossFunction = Callable[[nn.Module, Any], LossOutput]

DDP_OPTIONS: Any = {"gradient_as_bucket_view": True, "forward_sync_buffers": False, "init_sync": False}


class LossModule(nn.Module):
    """A model's loss as a forward pass, since that is what DDP and FSDP2 attach to."""

    def __init__(self, model: nn.Module, loss: LossFunction) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Any) -> LossOutput:
        """Return the loss. Without a batch it is zero, but depends on every weight."""
        if batch is None:
            trained = (parameter for parameter in self.parameters() if parameter.requires_grad)
            return LossOutput(sum(parameter.flatten()[:0].sum() for parameter in trained), 0)
        return self.loss(self.model, batch)


class Driver(NamedTuple):
    """The forward, backward and optimizer calls of a step, which DDP and Lightning each replace."""

    forward: Callable[[Any], LossOutput]
    backward: Callable[[Tensor], object]
    update: Callable[[], object]
    no_sync: Callable[[], AbstractContextManager[object]] = nullcontext
    """DDP's `no_sync`, for the passes whose gradients are not to be reduced yet."""

    def reduce(self) -> None:
        """Make DDP reduce all gradients, without adding to them."""
        self.backward(self.forward(None).mean)


class Sums(NamedTuple):
    """Totals over micro-batches: of fraction x loss, of the fractions, and of fraction x each metric."""

    loss: Tensor
    fraction: Tensor
    metrics: dict[str, Tensor]

    def values(self) -> list[Tensor]:
        """Return all totals, in an order that is the same on every rank."""
        return [self.loss, self.fraction, *(self.metrics[name] for name in sorted(self.metrics))]

    def with_values(self, values: Sequence[Tensor]) -> "Sums":
        loss, fraction, *totals = values
        by_name = dict(zip(sorted(self.metrics), totals, strict=True))
        return Sums(loss, fraction, {name: by_name[name] for name in self.metrics})


def weighted(metric: Scalar, weight: Tensor) -> Tensor:
    """Return weight x metric. A batch of weight zero adds nothing, though its metric is often 0 / 0."""
    return (weight * metric).detach().where(weight != 0, 0)
