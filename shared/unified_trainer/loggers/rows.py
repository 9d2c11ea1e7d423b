"""The rows of a config's run, made from the loop's events."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from unified_trainer.engine.protocol import Engine, Step, StepResult
from unified_trainer.loggers.base import Logger, Row, with_metrics
from unified_trainer.loop.events import Listener
from unified_trainer.loop.plan import LoopState

log = logging.getLogger(__name__)


class RunRows(Listener):
    def __init__(self, engine: Engine, backend: str, loggers: Sequence[Logger]) -> None:
        self._engine = engine
        self._backend = backend
        self._loggers = loggers
        self._tokens = 0.0

    def begin(self, state: LoopState) -> None:
        self._skipped = state.step - self._engine.read_counters().updates

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        self._tokens += step.draw.weight
        for logger in self._loggers:
            logger.advance(step.number, step.draw.weight)

    def log(self, step: Step, result: StepResult) -> None:
        loss, grad_norm = float(result.loss), float(result.grad_norm)  # Here the host waits for the device.
        counters = self._engine.read_counters()
        skipped = step.number - counters.updates
        row: dict[str, Any] = {
            "step": step.number,
            "loss": loss,
            "learning_rate": step.learning_rate,
            "grad_norm": grad_norm,
            "tokens_per_second": round(self._tokens / self.lap(), 1),
            "backend": self._backend,
            "loss_scale": counters.loss_scale,
            "skipped_steps": skipped,
        }
        self._emit(with_metrics(row, result.metrics))
        if skipped > self._skipped:
            log.warning("Skipped %d more non-finite steps by step %d.", skipped - self._skipped, step.number)
        elif not math.isfinite(loss):
            log.warning("The loss of step %d is not finite, and the step was not skipped.", step.number)
        self._skipped, self._tokens = skipped, 0.0

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        self._emit({"step": state.step, **metrics})

    def saving(self) -> None:
        for logger in self._loggers:
            logger.flush()  # A checkpoint is never ahead of the rows.

    def _emit(self, row: Row) -> None:
        for logger in self._loggers:
            logger.log(row)
