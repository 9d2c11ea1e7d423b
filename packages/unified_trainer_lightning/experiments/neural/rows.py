"""The rows that a neural model logs: one every so many steps, and one for each epoch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.loggers.base import Logger, Row
from unified_trainer.loop.events import Listener
from unified_trainer.loop.plan import LoopState


class EpochRows(Listener):
    def __init__(self, loss_factor: float) -> None:
        """`loss_factor` takes the training loss back to the target's unit."""
        self._loss_factor = loss_factor
        self.logger = Logger()
        self.last: dict[str, float] = {}
        """The row of the last whole epoch."""
        self.monitored: dict[str, float] = {}
        self._lent: set[str] = set()
        self.rate = math.nan
        self._loss_sum: Any = 0.0
        self._batches = 0
        self._norms: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "last": self.last,
            "monitored": self.monitored,
            "loss": [float(self._loss_sum), self._batches],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.last, self.monitored = state["last"], state["monitored"]
        self._loss_sum, self._batches = state["loss"]

    def add(self, loss: Any) -> None:
        self._loss_sum, self._batches = self._loss_sum + loss, self._batches + 1

    def measure_gradients(self, module: torch.nn.Module) -> None:
        named = [(name, one.grad) for name, one in module.named_parameters() if one.grad is not None]
        self._norms = {f"grad_norm/{name}": float(gradient.float().norm()) for name, gradient in named}
        self._norms["grad_norm/total"] = math.hypot(*self._norms.values())

    def log(self, step: Step, result: StepResult) -> None:
        loss = float(result.loss) * self._loss_factor
        row = {"step": step.number, "loss/step": loss, "learning_rate": step.learning_rate}
        self.logger.log(row | self._norms)

    def end_epoch(
        self, trainer: Trainer, state: LoopState, metrics: Mapping[str, float], history: Sequence[Row]
    ) -> None:
        """The row has what the module has logged too, and the module's schedulers may monitor all of it.

        In a refit they see the `history` of the chosen model instead, so that the rate moves as it did.
        """
        loss = self._loss_factor * float(self._loss_sum) / max(1, self._batches)
        ours = {"epoch": trainer.current_epoch + 1, "loss/train": loss, "learning_rate": self.rate}
        logged = trainer.callback_metrics.items()
        theirs = {name: float(one) for name, one in logged if name != "step" and name not in self._lent}
        self.last, self._loss_sum, self._batches = theirs | ours | self._norms | dict(metrics), 0.0, 0
        self.logger.log({"step": state.step, **self.last})
        earlier = history[trainer.current_epoch] if trainer.current_epoch < len(history) else {}
        self.monitored = self.last | {name: one for name, one in earlier.items() if one is not None}
        if trainer.lr_scheduler_configs:
            self._lent = self.monitored.keys() - theirs.keys()
            trainer.callback_metrics.update({name: torch.tensor(self.monitored[name]) for name in self._lent})
