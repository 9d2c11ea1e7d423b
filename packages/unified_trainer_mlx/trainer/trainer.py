"""`Trainer`, `train_step` and `Experiment` for MLX."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from unified_trainer.fit.experiment import BaseExperiment
from unified_trainer.fit.learner import StepOptions, build_train_step
from unified_trainer.fit.trainer import Fitter
from unified_trainer_mlx.trainer.learner import MlxLearner


class Trainer(Fitter):
    """Trains an MLX module in place.

    `loss_fn` may take `model` first, and returns a scalar or `(scalar, metrics)`. `compile` is a bool, or a
    mapping of `inputs`, `outputs` and `shapeless`; the model, the optimizer and the random state are always
    captured. `sync` says when weights and optimizer state are evaluated: each `step`, each `epoch`, or
    `none`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        loss_fn: Callable[..., Any],
        clip_grad_norm: float | None = None,
        compile: bool | Mapping[str, Any] = False,
        sync: str = "step",
    ) -> None:
        super().__init__(MlxLearner(model, optimizer, loss_fn, StepOptions(clip_grad_norm, compile, sync)))


def train_step(
    model: nn.Module,
    optimizer: optim.Optimizer,
    loss_fn: Callable[..., Any],
    clip_grad_norm: float | None = None,
    compile: bool | Mapping[str, Any] = False,
    sync: str = "step",
) -> Callable[..., mx.array]:
    """Return a function of the loss's arguments that differentiates, clips, updates, and returns the loss."""
    return build_train_step(MlxLearner(model, optimizer, loss_fn, StepOptions(clip_grad_norm, compile, sync)))


class Experiment(BaseExperiment):
    __doc__ = BaseExperiment.__doc__
    _trainer_class = Trainer
