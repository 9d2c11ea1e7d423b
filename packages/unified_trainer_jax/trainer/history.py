"""Records the JAX `Trainer`'s rows of metrics, and keeps them for `log_history`."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unified_trainer.dataflow.reduce import Reduce, reduce_values
from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.evaluation.losses import merge_metrics
from unified_trainer.loggers.base import Row, finite_or_null
from unified_trainer.loggers.recorder import MetricsRecorder
from unified_trainer.loop.plan import LoopState
from unified_trainer_jax.trainer.config import TrainingConfig
from unified_trainer_jax.trainer.multi_step import HostResults, MultiStepEngine

_MOST_UNREAD = 1000
"""The most results that may stay on the device."""


@dataclass
class LogState:
    """The state of the logs, which a checkpoint stores under the names of these fields."""

    micro_step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    window: list[float] = field(default_factory=list)
    """The losses since the last log."""
    last: dict[str, Any] = field(default_factory=dict)
    """The row of the last step that has been read."""


class HistoryRecorder(MetricsRecorder):
    """Keeps the rows and tells the callbacks. It reads the device once a log, or as a callback needs."""

    engine: MultiStepEngine

    def __init__(
        self, config: TrainingConfig, reduce: Reduce, notify: Callable[..., None], hooks: Container[str]
    ) -> None:
        self.logs = LogState()
        self.state = LoopState()
        self.config, self._reduce = config, reduce
        self.notify, self._hooks = notify, hooks
        self._unread: list[StepResult] = []
        self._before_last_log: LogState | None = None
        self._steps_since_log = 0
        self._deferred_log: Callable[[], None] | None = None

    def begin(self, state: LoopState) -> None:
        self._before_last_log, self._steps_since_log = None, 0
        self.notify("on_train_begin")

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        super().stepped(state, step, result)
        self.state = state
        self._steps_since_log += 1
        self.logs.micro_step += len(step.batch.micro_batches)
        self._unread.append(result)
        if "on_step_end" in self._hooks:
            self.notify("on_step_end", logs=dict(self.read().last))
        elif len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> LogState:
        """Wait for the device, and return the logs with all steps so far."""
        self.catch_up()
        if self._unread:
            self._add_results(self.state.step, self._request())
        return self.logs

    def catch_up(self) -> LogState:
        """Write the row that was deferred, if there is one, and return the logs."""
        write, self._deferred_log = self._deferred_log, None
        if write:
            write()
        return self.logs

    def log(self, step: Step | None = None, result: StepResult | None = None) -> None:
        """Log the steps since the last row. Among small steps that is deferred, so the device never idles."""
        number = self.state.step
        fetch = self._request() if self._unread else None
        self.catch_up()
        steps, self._steps_since_log = self._steps_since_log, 0
        is_awaited = "on_log" in self._hooks or not self.engine.groups_steps
        if is_awaited and fetch:
            fetch()
        seconds = self.lap()

        def write() -> None:
            if fetch:
                self._add_results(number, fetch)
            finite = [loss for loss in self.logs.window if math.isfinite(loss)]
            self.logs.window = []
            loss = reduce_values(finite, [1.0] * len(finite), self._reduce)
            self.record(self.logs.last | {"loss": loss, "seconds_per_step": seconds / steps})

        self._deferred_log = write
        if is_awaited:
            self.catch_up()

    def _request(self) -> Callable[[], HostResults]:
        unread, self._unread = self._unread, []
        return self.engine.request(unread)

    def _add_results(self, step: int, fetch: Callable[[], HostResults]) -> None:
        config = self.config
        losses, result, counters = fetch()
        self.logs.window += losses
        learning_rate = None if config.optimizer else config.learning_rate
        if config.schedule:
            learning_rate = float(config.schedule(int(counters.updates) - int(result.applied)))
        logs_grad_norm = config.compute_grad_norm or config.max_grad_norm
        row = {
            "step": step,
            "loss": losses[-1],
            "learning_rate": learning_rate,
            "grad_norm": float(result.grad_norm) if logs_grad_norm else None,
            "loss_scale": float(counters.loss_scale),
            "skipped_update": not result.applied,
        }
        self.logs.last = finite_or_null(merge_metrics(row, result.metrics))

    def record(self, row: Row) -> None:
        self.logs.history.append(dict(row))
        super().record(row)
        self.notify("on_log", logs=dict(row))

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        self.state = state
        self.catch_up()
        super().evaluated(state, metrics)
        self.notify("on_evaluate", metrics=dict(metrics))

    def saving(self) -> None:
        self.catch_up()
        super().saving()

    def epoch_ended(self, state: LoopState) -> None:
        self.state = state

    def finishing(self, state: LoopState) -> None:
        if self._steps_since_log:
            self._before_last_log = self.logs_to_store()
            self.log()
        self.catch_up()

    def logs_to_store(self) -> LogState:
        """Return the logs without a row that only the end of `train` brought, as an unbroken run has them."""
        now = self.read()
        return self._before_last_log or replace(now, history=list(now.history), window=list(now.window))
