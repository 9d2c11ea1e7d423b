"""The records of a run, made from the loop's events."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from unified_trainer.dataflow.reduce import Reduce, reduce_values
from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.loggers.base import Logger, finite_or_null, with_metrics
from unified_trainer.loop.events import Listener
from unified_trainer.loop.plan import LoopState
from unified_trainer_jax.door.config import TrainingConfig
from unified_trainer_jax.engine import JaxEngine

_MOST_UNREAD = 1000
"""Losses that may stay on the device."""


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
        self.engine: JaxEngine
        self.file = Logger()
        self._config, self._reduce, self._notify, self._wants = config, reduce, notify, wants
        self._unread: list[jax.Array] = []
        self._result: StepResult | None = None
        self._before_closing: Progress | None = None
        self._timed = 0

    def begin(self, state: LoopState) -> None:
        self._before_closing, self._timed = None, 0
        self._notify("on_train_begin")

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        self.state, self._result = state, result
        self._timed += 1
        self.progress.micro_step += len(step.draw.micro_batches)
        self._unread.append(result.loss)
        if self._wants("on_step_end"):
            self._notify("on_step_end", logs=dict(self.read().last))
        elif len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> Progress:
        if self._result is None:
            return self.progress
        (result, self._result), config = (self._result, None), self._config
        losses, result, counters = jax.device_get((self._unread, result[1:], self.engine.counters))
        grad_norm, applied, metrics = result
        self._unread.clear()
        self.progress.window += map(float, losses)
        rate = None if config.optimizer else config.learning_rate
        record = {
            "step": self.state.step,
            "loss": float(losses[-1]),
            "learning_rate": float(config.schedule(int(counters.updates) - int(applied)))
            if config.schedule
            else rate,
            "grad_norm": float(grad_norm) if config.compute_grad_norm or config.max_grad_norm else None,
            "loss_scale": float(counters.loss_scale),
            "skipped_update": not applied,
        }
        self.progress.last = finite_or_null(with_metrics(record, metrics))
        return self.progress

    def log(self, step: Step | None = None, result: StepResult | None = None) -> None:
        progress = self.read()
        finite, progress.window = [loss for loss in progress.window if math.isfinite(loss)], []
        loss = reduce_values(finite, [1.0] * len(finite), self._reduce)
        seconds, self._timed = self.lap() / self._timed, 0
        self._record(progress.last | {"loss": loss, "seconds_per_step": seconds})

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        self.state = state
        self._record({"step": state.step, **metrics})
        self._notify("on_evaluate", metrics=dict(metrics))

    def saving(self) -> None:
        self.file.flush()

    def passed(self, state: LoopState) -> None:
        self.state = state

    def finishing(self, state: LoopState) -> None:
        if self._timed:
            self._before_closing = self.to_store()
            self.log()

    def to_store(self) -> Progress:
        """Without a log that only the end of this call has brought, so that a resumed run logs as an unbroken
        one."""
        now = self.read()
        return self._before_closing or replace(now, history=list(now.history), window=list(now.window))

    def _record(self, row: dict[str, Any]) -> None:
        self.progress.history.append(row)
        self.file.log(row | {"backend": "jax"})
        self._notify("on_log", logs=dict(row))
