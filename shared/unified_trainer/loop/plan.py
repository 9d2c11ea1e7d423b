"""What happens at which step, and where a run stands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from unified_trainer.config.schema import Period
from unified_trainer.loop.best import Best

ENDLESS = 10**18
"""The last step of a run that ends with its data."""


class LoopState(NamedTuple):
    """What the loop needs to go on. The rest of a run's state is in the engine."""

    step: int = 0
    position: Any = None
    best: Best | None = None
    evaluated: int | None = None
    """The step of the latest evaluation."""


def _no_rate(step: int) -> float:
    return 0.0


@dataclass(frozen=True)
class Plan:
    seed: int
    schedule: Callable[[int], float] = _no_rate
    """For an engine whose optimizer has no rate of its own."""
    last_step: int = ENDLESS
    stop_at: int | None = None
    """A pause. Unlike the last step, it adds no row and no evaluation to those of an unbroken run."""
    log_interval: int | None = 10
    eval_steps: Period = None
    save_steps: Period = None
    save_epochs: int = 1
    """With `save_steps: epoch` and a feed that yields `PassEnd`, only every so many."""
    save_seconds: float | None = None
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
