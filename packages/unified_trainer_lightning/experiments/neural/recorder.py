"""Logs a neural model's steps and epochs, and shows their metrics to its schedulers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.loggers.base import Row
from unified_trainer.loggers.recorder import MetricsRecorder
from unified_trainer.loop.plan import LoopState


class EpochRecorder(MetricsRecorder):
    """The recorder of an experiment. `loss_factor` takes the training loss back to the target's unit."""

    def __init__(self, loss_factor: float) -> None:
        self._loss_factor = loss_factor
        self.last: dict[str, float] = {}
        """The row of the last full epoch."""
        self.monitored: dict[str, float] = {}
        self._injected: set[str] = set()
        self.learning_rate = math.nan
        self._loss_sum: Any = 0.0
        self._batches = 0
        self._norms: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        loss = [float(self._loss_sum), self._batches]
        return {"last": self.last, "monitored": self.monitored, "loss": loss}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.last, self.monitored = state["last"], state["monitored"]
        self._loss_sum, self._batches = state["loss"]

    def add_loss(self, loss: Any) -> None:
        self._loss_sum, self._batches = self._loss_sum + loss, self._batches + 1

    def measure_gradients(self, module: torch.nn.Module) -> None:
        named = [(name, weight.grad) for name, weight in module.named_parameters() if weight.grad is not None]
        self._norms = {f"grad_norm/{name}": float(gradient.float().norm()) for name, gradient in named}
        self._norms["grad_norm/total"] = math.hypot(*self._norms.values())

    def log(self, step: Step, result: StepResult) -> None:
        loss = float(result.loss) * self._loss_factor
        row = {"step": step.number, "loss/step": loss, "learning_rate": step.learning_rate}
        self.record(row | self._norms)

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        """Log nothing more, since the epoch's row has the metrics."""

    def saving(self) -> None:
        """Leave the flush to the write of the checkpoint, which comes less often."""

    def end_epoch(
        self, trainer: Trainer, state: LoopState, metrics: Mapping[str, float], history: Sequence[Row]
    ) -> None:
        """Log the epoch's row, with what the module has logged, and let its schedulers monitor all of it.

        In a refit they see the `history` of the chosen model instead, so that the learning rate moves as it
        did.
        """
        loss = self._loss_factor * float(self._loss_sum) / max(1, self._batches)
        ours = {"epoch": trainer.current_epoch + 1, "loss/train": loss, "learning_rate": self.learning_rate}
        logged = trainer.callback_metrics.items()
        theirs = {name: float(value) for name, value in logged if name not in ("step", *self._injected)}
        self.last = theirs | ours | self._norms | dict(metrics)
        self._loss_sum, self._batches = 0.0, 0
        self.record({"step": state.step, **self.last})
        earlier = history[trainer.current_epoch] if trainer.current_epoch < len(history) else {}
        self.monitored = self.last | {name: value for name, value in earlier.items() if value is not None}
        if trainer.lr_scheduler_configs:
            self._injected = self.monitored.keys() - theirs.keys()
            for name in self._injected:
                trainer.callback_metrics[name] = torch.tensor(self.monitored[name])
