"""The work between steps: it logs, evaluates, saves, and decides when to stop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from unified_trainer.engine.protocol import EpochEnd, Step, StepResult
from unified_trainer.loop.health import Health
from unified_trainer.loop.plan import ENDLESS, LoopState, Plan
from unified_trainer.schema.types import Period


class Listener:
    """The loop's events in their order, and a clock of training time. Override what you need."""

    _since = 0.0

    def begin(self, state: LoopState) -> None: ...

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        """Handle any step. Reading the result makes the host wait for the device."""

    def log(self, step: Step, result: StepResult) -> None: ...

    def epoch_ending(self) -> None: ...

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None: ...

    def sampled(self, rows: Sequence[Mapping[str, Any]]) -> None: ...

    def saving(self) -> None: ...

    def epoch_ended(self, state: LoopState) -> None: ...

    def finishing(self, state: LoopState) -> None:
        """Handle the end of the run, before its last save."""

    def lap(self) -> float:
        """Return the seconds since the last lap, without evaluation and saving."""
        start, self._since = self._since, time.perf_counter()
        return self._since - start

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start


@dataclass(frozen=True)
class Ranks:
    """The processes of a run. Rank 0 logs."""

    rank: int = 0
    any: Callable[[bool], bool] = bool
    """Returns whether a flag is set on any rank. All ranks call it after each step, so they stop together."""


class Checkpoints(Protocol):
    """The methods of a `CheckpointManager` that the loop calls between saves."""

    def confirm(self, step: int) -> None: ...

    def check(self) -> None: ...

    def finish(self, *, has_died: bool) -> None: ...


@dataclass
class Bookkeeper:
    """Logs, evaluates, saves and stops at the steps that the `Plan` names.

    Whoever runs the steps calls `begin`, `after_step`, `end_epoch` and `finish`. With `health`, a run that
    diverges ends without a save, and the caller reports the cause.
    """

    plan: Plan
    state: LoopState
    evaluate: Callable[[LoopState], Mapping[str, float]] | None = None
    save: Callable[[LoopState], None] | None = None
    checkpoints: Checkpoints | None = None
    listener: Listener = field(default_factory=Listener)
    stop_requested: Callable[[], bool] = lambda: False
    ranks: Ranks = Ranks()
    health: Health | None = None
    sample: Callable[[LoopState], Sequence[Mapping[str, Any]]] | None = None
    """Returns rows of text, at the steps of evaluations."""
    has_evaluation_failed: Callable[[], bool] = lambda: False
    """Returns whether an evaluation has failed. It may then lack metrics, and the run saves and stops."""

    def __post_init__(self) -> None:
        plan = self.plan
        self._saved, self._saved_at = self.state, time.monotonic()
        self.done = plan.is_over(self.state)
        self.has_improved = False
        """True if the latest evaluation was a new best."""
        if self.ranks.rank:
            self.listener = Listener()
        periods = (plan.log_interval, plan.eval_steps, plan.save_steps, plan.keep_every)
        self._period = math.gcd(*(period for period in periods if period and period != "epoch")) or ENDLESS

    def begin(self) -> None:
        self.listener.begin(self.state)
        self.listener.lap()

    def after_step(self, step: Step, result: StepResult) -> None:
        is_last = step.number == self.plan.last_step
        self.state = LoopState(step.number, step.batch.position, self.state.best, self.state.evaluated)
        self.listener.stepped(self.state, step, result)
        if self.health:
            self.health.stepped(step, result)
        is_marked = is_last or step.batch.ends_epoch or step.number == self.plan.save_at
        if is_marked or step.number % self._period == 0:
            self._do_what_is_due(step, result, is_last=is_last)
        if seconds := self.plan.save_seconds:
            is_time = self.ranks.rank == 0 and time.monotonic() - self._saved_at >= seconds
            if self.ranks.any(is_time):  # Only one clock counts.
                self._evaluate_and_save(evaluates=False, saves=True)
        self._decide_whether_done()

    def end_epoch(self, end: EpochEnd) -> None:
        """Evaluate and save at the end of an epoch. One that was cut short uses up no patience."""
        plan = self.plan
        self.listener.epoch_ending()
        self.state = self.state._replace(position=end.position)
        evaluates = plan.eval_steps == "epoch" and (end.is_empty or self.state.evaluated != self.state.step)
        saves = plan.save_steps == "epoch" and end.position.epoch % plan.save_epochs == 0
        self._evaluate_and_save(evaluates, saves, uses_patience=not end.position.row)
        self.listener.epoch_ended(self.state)
        self._decide_whether_done()

    def finish(self) -> None:
        self.listener.finishing(self.state)
        if self.health:
            self.health.conclude(is_finished=self.state.step == self.plan.last_step)
        if self.plan.save_last or self._is_asked_to_stop():
            self._save_if_sound()
        if self.checkpoints:
            self._confirm()
            self.checkpoints.finish(has_died=self._has_died)

    @property
    def _has_died(self) -> bool:
        return self.health is not None and self.health.cause_of_death is not None

    def _do_what_is_due(self, step: Step, result: StepResult, *, is_last: bool) -> None:
        plan = self.plan
        if (is_last and plan.log_last) or _is_due(plan.log_interval, step):
            self.listener.log(step, result)
        evaluates = (is_last and plan.evaluate_last) or _is_due(plan.eval_steps, step)
        saves = (
            _is_due(plan.save_steps, step) or _is_due(plan.keep_every, step) or step.number == plan.save_at
        )
        if (evaluates and (self.evaluate or self.sample)) or (saves and self.save):
            float(result.loss)  # The steps that are still on the device count as training time.
            self._evaluate_and_save(evaluates, saves)

    def _evaluate_and_save(self, evaluates: bool, saves: bool, *, uses_patience: bool = True) -> None:
        with self.listener.off_the_clock():
            if evaluates and self.evaluate:
                metrics = self.evaluate(self.state)
                self._update_best(metrics, uses_patience)
                if metrics or not self.has_evaluation_failed():
                    self.listener.evaluated(self.state, metrics)
                saves = saves or (self.plan.save_best and self.has_improved)
            if evaluates and self.sample and (rows := self.sample(self.state)):
                self.listener.sampled(rows)
            if saves:
                self._save_if_sound()

    def _update_best(self, metrics: Mapping[str, float], uses_patience: bool) -> None:
        best = self.state.best
        if best and best.metric not in metrics and self.has_evaluation_failed():
            self.has_improved = False
        elif best:
            updated = best.after(self.state.step, metrics, self.plan.min_delta)
            self.has_improved = updated.improved
            if uses_patience or updated.improved:
                best = updated
        self.state = self.state._replace(best=best, evaluated=self.state.step)

    def _save_if_sound(self) -> None:
        if self.health:
            self.health.saving()
        if self.save and self._saved is not self.state and not self._has_died:
            self._confirm()
            self.listener.saving()
            self.save(self.state)
            self._saved, self._saved_at = self.state, time.monotonic()

    def _confirm(self) -> None:
        if self.checkpoints and self.health:
            self.checkpoints.confirm(self.health.sound_step)

    def _is_asked_to_stop(self) -> bool:
        return self.stop_requested() or self.has_evaluation_failed()

    def _decide_whether_done(self) -> None:
        if self.checkpoints:
            self._confirm()
            self.checkpoints.check()
        must_stop = self._is_asked_to_stop() or self.plan.is_over(self.state) or self._has_died
        self.done = self.ranks.any(must_stop)


def _is_due(period: Period, step: Step) -> bool:
    if period == "epoch":
        return step.batch.ends_epoch
    return period is not None and step.number % period == 0
