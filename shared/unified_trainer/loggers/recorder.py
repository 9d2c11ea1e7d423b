"""Makes rows of metrics from the loop's events, and hands them to the loggers."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, TypeVar

from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.engine.update_rule import Counters
from unified_trainer.evaluation.losses import merge_metrics
from unified_trainer.loggers.base import Logger, Row
from unified_trainer.loggers.mfu import MfuMeter
from unified_trainer.loggers.profile import Profile
from unified_trainer.loop.bookkeeper import Listener
from unified_trainer.loop.health import Watched
from unified_trainer.loop.plan import LoopState
from unified_trainer.models.balancing import summarized

log = logging.getLogger(__name__)

T = TypeVar("T")


class MetricsRecorder(Listener):
    """Sends every row to the loggers. Each interface has its own training row, which its `log` makes."""

    loggers: Sequence[Logger] = ()

    def record(self, row: Row) -> None:
        for logger in self.loggers:
            logger.log(row)

    def flush(self) -> None:
        for logger in self.loggers:
            logger.flush()

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        for logger in self.loggers:
            logger.advance(step.number, step.batch.tokens or step.batch.weight)

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        self.record({"step": state.step, **metrics})

    def sampled(self, rows: Sequence[Row]) -> None:
        for logger in self.loggers:
            logger.log_samples(rows)

    def saving(self) -> None:
        self.flush()  # A checkpoint is never ahead of the rows.


class RunRecorder(MetricsRecorder):
    """The recorder of `train` and `fit`, whose rows have the throughput and the count of skipped steps."""

    def __init__(
        self,
        engine: Watched,
        backend: str,
        loggers: Sequence[Logger] = (),
        mfu: MfuMeter | None = None,
        profile: Profile | None = None,
    ) -> None:
        self.loggers = loggers
        self._engine, self._backend = engine, backend
        self._mfu, self._profile = mfu, profile
        self.on_step: Callable[[Step, StepResult], None] | None = None
        self._tokens = self._data_seconds = self._peak_seconds = 0.0

    def timed(self, feed: Iterator[T]) -> Generator[T, None, None]:
        """Yield the feed's items, and count the wait for each as `data_wait`."""
        with closing(feed) if isinstance(feed, Generator) else nullcontext():
            start = time.perf_counter()
            for item in feed:
                self._data_seconds += time.perf_counter() - start
                yield item
                start = time.perf_counter()

    def begin(self, state: LoopState) -> None:
        self._skipped = state.step - self._engine.read_counters().updates
        if self._profile and self._profile.toggles_after(state.step):
            self._profile.toggle(state.step)

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        super().stepped(state, step, result)
        self._tokens += step.batch.tokens or step.batch.weight
        if self._mfu:
            self._peak_seconds += self._mfu.seconds_at_peak(step.batch)
        if self._profile and self._profile.toggles_after(step.number):
            float(result.loss)
            with self.off_the_clock():
                self._profile.toggle(step.number)
        if self.on_step:
            self.on_step(step, result)

    def log(self, step: Step, result: StepResult) -> None:
        loss, grad_norm = float(result.loss), float(result.grad_norm)  # Here the host waits for the device.
        row = self.training_row(step, loss, grad_norm, self._engine.read_counters(), self.lap())
        self.record(merge_metrics(row, {**step.batch.metrics, **summarized(result.metrics)}))
        if step.batch.samples:
            self.sampled([{"step": step.number, **sample} for sample in step.batch.samples])
        newly_skipped = row["skipped_steps"] - self._skipped
        if newly_skipped > 0:
            log.warning("Skipped %d more non-finite steps by step %d.", newly_skipped, step.number)
        elif not math.isfinite(loss):
            log.warning("The loss of step %d is not finite, and the step was not skipped.", step.number)
        self._skipped += newly_skipped
        self._tokens = self._data_seconds = self._peak_seconds = 0.0

    def training_row(
        self, step: Step, loss: float, grad_norm: float, counters: Counters, seconds: float
    ) -> dict[str, Any]:
        """Return a row without the metrics of a user's loss, none of which may have one of its keys."""
        return {
            "step": step.number,
            "loss": loss,
            "learning_rate": step.learning_rate,
            "grad_norm": grad_norm,
            "tokens_per_second": float(f"{self._tokens / seconds:.6g}"),
            "data_wait": round(min(1, self._data_seconds / seconds), 4),
            **({"mfu": float(f"{self._peak_seconds / seconds:.4g}")} if self._mfu else {}),
            "backend": self._backend,
            "loss_scale": counters.loss_scale,
            "skipped_steps": step.number - counters.updates,
        }
