"""The loop orders the work around each step. An engine drives it."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from unified_trainer.config.schema import Period
from unified_trainer.data.prefetch import prefetch
from unified_trainer.engine.protocol import Draw, Engine, Step, StepResult
from unified_trainer.loggers.base import Logger
from unified_trainer.loop.best import Best
from unified_trainer.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoopState:
    """What the loop needs to go on. The rest of a run's state is in the engine."""

    step: int = 0
    position: Any = None
    best: Best | None = None


@dataclass(frozen=True)
class Plan:
    """What happens at which step."""

    backend: str
    seed: int
    schedule: Callable[[int], float]
    last_step: int
    stop_at: int | None = None
    """A pause. Unlike the last step, it adds no row and no evaluation to those of an unbroken run."""
    log_interval: int = 10
    eval_steps: Period = None
    save_steps: Period = None
    keep_every: int | None = None
    patience: int | None = None

    @property
    def end(self) -> int:
        return self.last_step if self.stop_at is None else min(self.stop_at, self.last_step)

    def is_over(self, state: LoopState) -> bool:
        return state.step >= self.end or (state.best is not None and state.best.exhausts(self.patience))


@dataclass(frozen=True)
class Ranks:
    """The processes of a run. Rank 0 logs and saves."""

    rank: int = 0
    size: int = 1
    any: Callable[[bool], bool] = bool
    """Whether the flag is set on any rank. All ranks call it after each step, so they stop together."""


class Saver(Protocol):
    def save(self, engine: Engine, state: LoopState) -> None:
        """Save, then prune. It may return before the files are written."""

    def check(self) -> None:
        """Raise the error of a background save that has failed."""

    def wait(self) -> None: ...


class Loop:
    """`run` is `begin`, then the engine calling `after_step` for each of `steps`, then `finish`.

    `draws` is any iterable that starts at the state's position. If it ends, so does the run.
    """

    def __init__(
        self,
        engine: Engine,
        draws: Iterable[Draw],
        plan: Plan,
        state: LoopState,
        *,
        evaluate: Callable[[], Mapping[str, float]] | None = None,
        saver: Saver | None = None,
        loggers: Sequence[Logger] = (),
        stop_requested: Callable[[], bool] = lambda: False,
        ranks: Ranks = Ranks(),
    ) -> None:
        self.state = state
        self.done = plan.is_over(state)
        self._engine = engine
        self._plan = plan
        self._evaluate = evaluate
        self._saver = saver if ranks.rank == 0 else None
        self._loggers = loggers if ranks.rank == 0 else ()
        self._stop_requested = stop_requested
        self._ranks = ranks
        self._steps: Generator[Step, None, None] = prefetch(self._number(draws, state.step + 1))
        self._saved_step = state.step

    def run(self) -> LoopState:
        self.begin()
        try:
            if not self.done:
                self._engine.drive(self)
        finally:
            self._steps.close()
        self.finish()
        return self.state

    def begin(self) -> None:
        self._skipped = self.state.step - self._engine.read_counters().updates
        self._tokens, self._since = 0.0, time.perf_counter()

    def steps(self) -> Iterator[Step]:
        return self._steps

    def after_step(self, step: Step, result: StepResult) -> None:
        """Log, evaluate, update the best, save, prune, and decide whether to stop."""
        plan, is_last = self._plan, step.number == self._plan.last_step
        self.state = replace(self.state, step=step.number, position=step.draw.position)
        self._tokens += step.draw.weight
        for logger in self._loggers:
            logger.advance(step.number)
        if is_last or _is_due(plan.log_interval, step):
            self._log_step(step, result)
        if self._evaluate and (is_last or _is_due(plan.eval_steps, step)):
            with self._off_the_clock(result):
                self._record_evaluation(self._evaluate())
        is_best = self.state.best is not None and self.state.best.step == step.number
        if is_best or _is_due(plan.save_steps, step) or _is_due(plan.keep_every, step):
            with self._off_the_clock(result):
                self._save()
        if self._saver:
            self._saver.check()
        self.done = self._ranks.any(self._stop_requested()) or plan.is_over(self.state)

    def finish(self) -> None:
        """Whatever ended the run, its last step is saved."""
        self._save()
        if self._saver:
            self._saver.wait()

    def _number(self, draws: Iterable[Draw], first: int) -> Iterator[Step]:
        plan, rank = self._plan, self._ranks.rank
        for number, draw in zip(range(first, plan.end + 1), draws, strict=False):
            seeds = [
                derive_seed(plan.seed, "dropout", number, i, rank) for i in range(len(draw.micro_batches))
            ]
            yield Step(number, draw, plan.schedule(number), seeds)

    def _log_step(self, step: Step, result: StepResult) -> None:
        loss, grad_norm = float(result.loss), float(result.grad_norm)  # Here the host waits for the device.
        counters, now = self._engine.read_counters(), time.perf_counter()
        skipped = step.number - counters.updates
        self._emit(
            {
                "step": step.number,
                "loss": loss,
                "learning_rate": step.learning_rate,
                "grad_norm": grad_norm,
                "tokens_per_second": round(self._tokens / (now - self._since), 1),
                "backend": self._plan.backend,
                "loss_scale": counters.loss_scale,
                "skipped_steps": skipped,
            }
        )
        if skipped > self._skipped and self._ranks.rank == 0:
            log.warning("Skipped %d more non-finite steps by step %d.", skipped - self._skipped, step.number)
        elif not math.isfinite(loss) and self._ranks.rank == 0:
            log.warning("The loss of step %d is not finite, and the step was not skipped.", step.number)
        self._skipped, self._tokens, self._since = skipped, 0.0, now

    def _record_evaluation(self, scores: Mapping[str, float]) -> None:
        metrics = {f"eval_{name}": value for name, value in scores.items()}
        self._emit({"step": self.state.step, **metrics})
        if self.state.best:
            self.state = replace(self.state, best=self.state.best.after(self.state.step, metrics))

    def _emit(self, row: dict[str, Any]) -> None:
        for logger in self._loggers:
            logger.log(row)

    def _save(self) -> None:
        if self._saver and self._saved_step != self.state.step:
            for logger in self._loggers:
                logger.flush()  # A checkpoint is never ahead of the rows.
            self._saver.save(self._engine, self.state)
            self._saved_step = self.state.step

    @contextmanager
    def _off_the_clock(self, result: StepResult) -> Iterator[None]:
        """Keep evaluation and saving out of the tokens per second."""
        float(result.loss)  # The steps that are still on the device do count.
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start


def _is_due(period: Period, step: Step) -> bool:
    if period == "epoch":
        return step.draw.ends_pass
    return period is not None and step.number % period == 0
