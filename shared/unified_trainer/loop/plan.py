"""The plan of what happens at which step, the schedule of the learning rate, and the state of the loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from unified_trainer.config.schema import OptimizerConfig
from unified_trainer.loop.best import Best
from unified_trainer.schema.types import Period

ENDLESS = 10**18
"""The last step of a run that ends with its data."""


class LoopState(NamedTuple):
    """The state that the loop needs to go on. The rest of a run's state is in the engine."""

    step: int = 0
    position: Any = None
    best: Best | None = None
    evaluated: int | None = None
    """The step of the latest evaluation."""

    @property
    def epoch(self) -> int:
        """The epoch of the latest step. At the end of an epoch, the position is in the next already."""
        return self.position.epoch if self.position.row else max(0, self.position.epoch - 1)


@dataclass(frozen=True)
class Schedule:
    """The learning rate as a function of the step."""

    optimizer: OptimizerConfig
    length: int
    """The resolved `schedule_steps`."""
    warmup: int
    """The steps of the warm-up."""

    @classmethod
    def of(cls, optimizer: OptimizerConfig, length: int) -> "Schedule":
        """Return the schedule of a new run, where `warmup_ratio` is a share of `length`."""
        if optimizer.warmup_ratio is not None:
            return cls(optimizer, length, math.ceil(length * optimizer.warmup_ratio))
        assert optimizer.warmup_steps is not None
        return cls(optimizer, length, optimizer.warmup_steps)

    def __call__(self, step: int) -> float:
        """Return the learning rate of a step, counted from 1. A decay has the peak at its first step."""
        settings = self.optimizer
        peak, floor, warmup = settings.learning_rate, settings.min_learning_rate, self.warmup
        if step <= warmup:
            return peak * step / warmup
        if settings.schedule == "constant":
            return peak
        if step > self.length:
            return floor
        start = warmup
        if settings.schedule == "wsd":
            start = max(warmup, self.length - (settings.decay_steps or math.ceil(self.length / 5)))
        progress = max(0, step - start - 1) / (self.length - start)
        left = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
        return floor + (peak - floor) * left


def _no_schedule(step: int) -> float:
    return 0.0


@dataclass(frozen=True)
class Plan:
    """The steps at which a run logs, evaluates, saves and stops, and the learning rate of each."""

    seed: int
    schedule: Callable[[int], float] = _no_schedule  # Not a lambda, since Lightning pickles the plan.
    """The learning rate of each step, for an engine whose optimizer has none of its own."""
    last_step: int = ENDLESS
    stop_at: int | None = None
    """The step of a pause. Unlike the last step, it adds no row and no evaluation of its own."""
    log_interval: int | None = 10
    eval_steps: Period = None
    save_steps: Period = None
    save_epochs: int = 1
    """The epochs between two saves, with `save_steps: epoch` and a feed that yields `EpochEnd`."""
    save_seconds: float | None = None
    save_at: int | None = None
    """A step that is saved besides those of the intervals."""
    keep_every: int | None = None
    patience: int | None = None
    min_delta: float = 0.0
    log_last: bool = True
    evaluate_last: bool = True
    save_last: bool = True
    save_best: bool = True

    @cached_property
    def end(self) -> int:
        return self.last_step if self.stop_at is None else min(self.stop_at, self.last_step)

    def is_over(self, state: LoopState) -> bool:
        return state.step >= self.end or (state.best is not None and state.best.exhausts(self.patience))
