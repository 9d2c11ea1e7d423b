"""The records of a run, made from the loop's events."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unified_trainer.dataflow.reduce import Reduce, reduce_values
from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.evaluation.losses import with_metrics
from unified_trainer.loggers.base import Logger, finite_or_null
from unified_trainer.loop.events import Listener
from unified_trainer.loop.plan import LoopState
from unified_trainer_jax.trainer.config import TrainingConfig
from unified_trainer_jax.trainer.multi_step import MultiStepEngine, Reading

_MOST_UNREAD = 1000
"""Results that may stay on the device."""


@dataclass
class Progress:
    """What a checkpoint holds of the records."""

    micro_step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    window: list[float] = field(default_factory=list)
    """The losses since the last log."""
    last: dict[str, Any] = field(default_factory=dict)
    """The record of the last step that has been read."""


class History(Listener):
    """It reads the device once for each log, or at each step if a callback wants that."""

    def __init__(
        self,
        config: TrainingConfig,
        reduce: Reduce,
        notify: Callable[..., None],
        wants: Callable[[str], bool],
    ) -> None:
        self.progress = Progress()
        self.state = LoopState()
        self.engine: MultiStepEngine
        self.file = self.bar = Logger()
        self._config, self._reduce, self._notify, self._wants = config, reduce, notify, wants
        self._unread: list[StepResult] = []
        self._before_closing: Progress | None = None
        self._timed = 0
        self._late: Callable[[], None] | None = None

    def begin(self, state: LoopState) -> None:
        self._before_closing, self._timed = None, 0
        self._notify("on_train_begin")

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        self.state = state
        self._timed += 1
        self.bar.advance(step.number, step.batch.weight)
        self.progress.micro_step += len(step.batch.micro_batches)
        self._unread.append(result)
        if self._wants("on_step_end"):
            self._notify("on_step_end", logs=dict(self.read().last))
        elif len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> Progress:
        """With all steps so far."""
        self.catch_up()
        if self._unread:
            self._take(self.state.step, self._request())
        return self.progress

    def catch_up(self) -> Progress:
        """With all logs so far."""
        late, self._late = self._late, None
        if late:
            late()
        return self.progress

    def log(self, step: Step | None = None, result: StepResult | None = None) -> None:
        """Among small steps, a log that no callback awaits is read at the next, so the device never idles."""
        number, reading = self.state.step, self._request() if self._unread else None
        self.catch_up()
        steps, self._timed = self._timed, 0

        def write() -> None:
            if reading:
                self._take(number, reading)
            progress = self.progress
            finite, progress.window = [loss for loss in progress.window if math.isfinite(loss)], []
            loss = reduce_values(finite, [1.0] * len(finite), self._reduce)
            self._record(progress.last | {"loss": loss, "seconds_per_step": seconds / steps})

        is_awaited = self._wants("on_log") or not self.engine.bursts
        if is_awaited and reading:
            reading()
        seconds, self._late = self.lap(), write
        if is_awaited:
            self.catch_up()

    def _request(self) -> Callable[[], Reading]:
        unread, self._unread = self._unread, []
        return self.engine.request(unread)

    def _take(self, step: int, reading: Callable[[], Reading]) -> None:
        config, (losses, (_, grad_norm, applied, metrics), counters) = self._config, reading()
        self.progress.window += losses
        rate = None if config.optimizer else config.learning_rate
        record = {
            "step": step,
            "loss": losses[-1],
            "learning_rate": float(config.schedule(int(counters.updates) - int(applied)))
            if config.schedule
            else rate,
            "grad_norm": float(grad_norm) if config.compute_grad_norm or config.max_grad_norm else None,
            "loss_scale": float(counters.loss_scale),
            "skipped_update": not applied,
        }
        self.progress.last = finite_or_null(with_metrics(record, metrics))

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        self.state = state
        self.catch_up()
        self._record({"step": state.step, **metrics})
        self._notify("on_evaluate", metrics=dict(metrics))

    def saving(self) -> None:
        self.catch_up()
        self.file.flush()

    def passed(self, state: LoopState) -> None:
        self.state = state

    def finishing(self, state: LoopState) -> None:
        if self._timed:
            self._before_closing = self.to_store()
            self.log()
        self.catch_up()

    def to_store(self) -> Progress:
        """Without a log that only the end of this call has brought, so that a resumed run logs as an unbroken
        one."""
        now = self.read()
        return self._before_closing or replace(now, history=list(now.history), window=list(now.window))

    def _record(self, row: dict[str, Any]) -> None:
        self.progress.history.append(row)
        self.file.log(row | {"backend": "jax"})
        self.bar.log(row)
        self._notify("on_log", logs=dict(row))
