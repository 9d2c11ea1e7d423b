"""`Trainer`, `train_step` and `Experiment` for torch, as MLX has them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from unified_trainer.fit.experiment import BaseExperiment
from unified_trainer.fit.learner import StepOptions, build_train_step
from unified_trainer.fit.trainer import Fitter
from unified_trainer_torch.trainer.learner import TorchLearner


class Trainer(Fitter):
    """Trains a torch module in place, on the device that it is on.

    `loss_fn` may take `model` first, and returns a scalar or `(scalar, metrics)`. `compile` is a bool, or the
    options of `torch.compile`. torch is never lazy, so `sync` changes nothing. A `scheduler` advances with
    each update, or, for `ReduceLROnPlateau`, with each epoch's monitor value.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: Callable[..., Any],
        clip_grad_norm: float | None = None,
        compile: bool | Mapping[str, Any] = False,
        sync: str = "step",
        *,
        scheduler: LRScheduler | None = None,
    ) -> None:
        options = StepOptions(clip_grad_norm, compile, sync)
        super().__init__(TorchLearner(model, optimizer, loss_fn, options, scheduler))


def train_step(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: Callable[..., Any],
    clip_grad_norm: float | None = None,
    compile: bool | Mapping[str, Any] = False,
    sync: str = "step",
) -> Callable[..., Tensor]:
    """Return a function of the loss's arguments that differentiates, clips, updates, and returns the loss."""
    options = StepOptions(clip_grad_norm, compile, sync)
    return build_train_step(TorchLearner(model, optimizer, loss_fn, options))


class Experiment(BaseExperiment):
    __doc__ = BaseExperiment.__doc__
    _trainer_class = Trainer
