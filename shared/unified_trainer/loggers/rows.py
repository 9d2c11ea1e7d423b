"""The rows of a config's run or of `fit`, made from the loop's events."""

import logging
import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, TypeVar

from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.evaluation.losses import with_metrics
from unified_trainer.loggers.base import Logger, Row
from unified_trainer.loggers.mfu import MfuMeter
from unified_trainer.loggers.profile import Profile
from unified_trainer.loop.events import Listener
from unified_trainer.loop.health import Watched
from unified_trainer.loop.plan import LoopState

log = logging.getLogger(__name__)

T = TypeVar("T")

KEYS = (
    *("step", "loss", "learning_rate", "grad_norm", "tokens_per_second", "data_wait", "backend"),
    *("loss_scale", "skipped_steps"),
)
"""Those of every training row, which no metric may have as its name."""


class RunRows(Listener):
    def __init__(
        self,
        engine: Watched,
        backend: str,
        loggers: Sequence[Logger],
        utilisation: MfuMeter | None = None,
        profile: Profile | None = None,
    ) -> None:
        self._engine = engine
        self._backend = backend
        self._loggers = loggers
        self._utilisation, self._profile = utilisation, profile
        self._tokens = self._waited = self._at_peak = 0.0

    def timing(self, step_batches: Iterator[T]) -> Iterator[T]:
        """The same draws. The wait for each goes into `data_wait`."""
        with closing(step_batches) if isinstance(step_batches, Generator) else nullcontext():
            start = time.perf_counter()
            for step_batch in step_batches:
                self._waited += time.perf_counter() - start
                yield step_batch
                start = time.perf_counter()

    def begin(self, state: LoopState) -> None:
        self._skipped = state.step - self._engine.read_counters().updates
        if self._profile and self._profile.turns_after(state.step):
            self._profile.turn(state.step)

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        self._tokens += step.batch.weight
        for logger in self._loggers:
            logger.advance(step.number, step.batch.weight)
        if self._utilisation:
            self._at_peak += self._utilisation.seconds_at_peak(step.batch)
        if self._profile and self._profile.turns_after(step.number):
            float(result.loss)
            with self.off_the_clock():
                self._profile.turn(step.number)

    def log(self, step: Step, result: StepResult) -> None:
        loss, grad_norm = float(result.loss), float(result.grad_norm)  # Here the host waits for the device.
        counters = self._engine.read_counters()
        skipped, seconds = step.number - counters.updates, self.lap()
        row: dict[str, Any] = {
            "step": step.number,
            "loss": loss,
            "learning_rate": step.learning_rate,
            "grad_norm": grad_norm,
            "tokens_per_second": float(f"{self._tokens / seconds:.6g}"),
            "data_wait": round(min(1, self._waited / seconds), 4),
            **({"mfu": float(f"{self._at_peak / seconds:.4g}")} if self._utilisation else {}),
            "backend": self._backend,
            "loss_scale": counters.loss_scale,
            "skipped_steps": skipped,
        }
        self._emit(with_metrics(row, result.metrics))
        if skipped > self._skipped:
            log.warning("Skipped %d more non-finite steps by step %d.", skipped - self._skipped, step.number)
        elif not math.isfinite(loss):
            log.warning("The loss of step %d is not finite, and the step was not skipped.", step.number)
        self._skipped = skipped
        self._tokens = self._waited = self._at_peak = 0.0

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        self._emit({"step": state.step, **metrics})

    def saving(self) -> None:
        for logger in self._loggers:
            logger.flush()  # A checkpoint is never ahead of the rows.

    def _emit(self, row: Row) -> None:
        for logger in self._loggers:
            logger.log(row)
