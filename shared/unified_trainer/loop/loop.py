"""The loop orders the work around each step. An engine drives it, and every door leads to it."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from unified_trainer.config.schema import Period
from unified_trainer.engine.protocol import EpochEnd, Step, StepBatch, Stepper, StepResult
from unified_trainer.loop.events import Listener
from unified_trainer.loop.health import Health
from unified_trainer.loop.plan import ENDLESS, LoopState, Plan
from unified_trainer.utils.seeds import derive_seed


@dataclass(frozen=True)
class Ranks:
    """The processes of a run. Rank 0 logs."""

    rank: int = 0
    size: int = 1
    any: Callable[[bool], bool] = bool
    """Whether the flag is set on any rank. All ranks call it after each step, so they stop together."""


class Saver(Protocol):
    def save(self, state: LoopState) -> None:
        """Save, then prune. It may return before the files are written."""

    def confirm(self, step: int) -> None:
        """Note that the checkpoints up to this step are sound. Only a loop with a `Health` calls it."""
        return

    def discard_unconfirmed(self) -> None:
        """Take the checkpoints that were never confirmed out of a run that has died."""
        return

    def check(self) -> None:
        """Raise the error of a background save that has failed."""

    def wait(self) -> None: ...


class Loop:
    """`run` is `begin`, then the engine calling `after_step` for each of `steps`, then `finish`.

    `feed` is any iterable that starts at the state's position. If it ends, so does the run. A driver that has
    its own data and steps gives neither that nor an engine, and calls the parts itself. With
    `health`, a run that has died ends without a save, and the caller reports the cause.
    """

    def __init__(
        self,
        engine: Stepper | None,
        feed: Iterable[StepBatch | EpochEnd],
        plan: Plan,
        state: LoopState,
        *,
        evaluate: Callable[[LoopState], Mapping[str, float]] | None = None,
        saver: Saver | None = None,
        listener: Listener | None = None,
        stop_requested: Callable[[], bool] = lambda: False,
        ranks: Ranks = Ranks(),
        health: Health | None = None,
    ) -> None:
        self.state = self._saved = state
        self.done = plan.is_over(state)
        self._engine = engine
        self._feed = iter(feed)
        self._plan = plan
        self._evaluate = evaluate
        self._saver = saver
        self._listener = listener if listener and ranks.rank == 0 else Listener()
        self._stop_requested = stop_requested
        self._ranks = ranks
        self._health = health
        self._saved_at = time.monotonic()
        periods = (plan.log_interval, plan.eval_steps, plan.save_steps, plan.keep_every)
        self._period = math.gcd(*(period for period in periods if period and period != "epoch")) or ENDLESS

    def run(self) -> LoopState:
        assert self._engine is not None
        self.begin()
        try:
            if not self.done:
                self._engine.drive(self)
        finally:
            if isinstance(self._feed, Generator):
                self._feed.close()
        self.finish()
        return self.state

    def begin(self) -> None:
        self._listener.begin(self.state)
        self._listener.lap()

    def steps(self) -> Iterator[Step]:
        plan, rank, number = self._plan, self._ranks.rank, self.state.step
        for item in self._feed:
            if isinstance(item, EpochEnd):
                self.end_of_pass(item)
            else:
                number += 1
                parts = range(len(item.micro_batches))
                seeds = [derive_seed(plan.seed, "dropout", number, index, rank) for index in parts]
                yield Step(number, item, plan.schedule(number), seeds)
            if self.done or number >= plan.end:
                return

    def after_step(self, step: Step, result: StepResult) -> None:
        """Log, evaluate, update the best, save, prune, and decide whether to stop."""
        is_last = step.number == self._plan.last_step
        self.state = LoopState(step.number, step.batch.position, *self.state[2:])
        self._listener.stepped(self.state, step, result)
        if self._health:
            self._health.stepped(step, result)
        if is_last or step.batch.ends_epoch or step.number % self._period == 0:
            self._do_what_is_due(step, result, is_last=is_last)
        if (seconds := self._plan.save_seconds) and self._ranks.any(
            self._ranks.rank == 0 and time.monotonic() - self._saved_at >= seconds  # Others may never save.
        ):
            self._evaluate_and_save(evaluates=False, saves=True)
        self._decide()

    def _do_what_is_due(self, step: Step, result: StepResult, *, is_last: bool) -> None:
        plan = self._plan
        if (is_last and plan.log_last) or _is_due(plan.log_interval, step):
            self._listener.log(step, result)
        evaluates = (is_last and plan.evaluate_last) or _is_due(plan.eval_steps, step)
        saves = _is_due(plan.save_steps, step) or _is_due(plan.keep_every, step)
        if (evaluates and self._evaluate) or (saves and self._saver):
            float(result.loss)  # The steps that are still on the device count as training time.
            self._evaluate_and_save(evaluates, saves)

    def end_of_pass(self, end: EpochEnd) -> None:
        plan, self.state = self._plan, self.state._replace(position=end.position)
        is_news = end.is_empty or self.state.evaluated != self.state.step
        saves = plan.save_steps == "epoch" and end.position.epoch % plan.save_epochs == 0
        self._evaluate_and_save(plan.eval_steps == "epoch" and is_news, saves)
        self._listener.passed(self.state)
        self._decide()

    def finish(self) -> None:
        self._listener.finishing(self.state)
        if self._health:
            self._health.conclude(is_finished=self.state.step == self._plan.last_step)
        if self._plan.save_last or self._stop_requested():
            self._save()
        if self._saver:
            self._confirm()
            if self._has_died:
                self._saver.discard_unconfirmed()
            self._saver.wait()

    @property
    def _has_died(self) -> bool:
        return self._health is not None and self._health.cause_of_death is not None

    def _evaluate_and_save(self, evaluates: bool, saves: bool) -> None:
        with self._listener.off_the_clock():
            if evaluates and self._evaluate:
                metrics, (step, position, best, _) = self._evaluate(self.state), self.state
                best = best and best.after(step, metrics, self._plan.min_delta)
                self.state = LoopState(step, position, best, evaluated=step)
                self._listener.evaluated(self.state, metrics)
                saves = saves or (self._plan.save_best and best is not None and best.improved)
            if saves:
                self._save()

    def _save(self) -> None:
        if self._health:
            self._health.saving()
        if self._saver and self._saved is not self.state and not self._has_died:
            self._confirm()
            self._listener.saving()
            self._saver.save(self.state)
            self._saved, self._saved_at = self.state, time.monotonic()

    def _confirm(self) -> None:
        if self._saver and self._health:
            self._saver.confirm(self._health.sound_step)

    def _decide(self) -> None:
        if self._saver:
            self._confirm()
            self._saver.check()
        self.done = self._ranks.any(
            self._stop_requested() or self._plan.is_over(self.state) or self._has_died
        )


def _is_due(period: Period, step: Step) -> bool:
    if period == "epoch":
        return step.batch.ends_epoch
    return period is not None and step.number % period == 0
