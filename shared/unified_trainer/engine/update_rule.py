"""Averaging, clipping, loss scaling and skipping: one rule that every engine runs on its own device."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from unified_trainer.schema.types import MAX_LOSS_SCALE

INITIAL_LOSS_SCALE, GROWTH_INTERVAL = 32768.0, 2000
"""The defaults of a dynamic loss scale."""

Scalar = Any
"""A Python number, or an array of any framework that holds one. `float()` waits for it."""

FLOATS = SimpleNamespace(
    isfinite=math.isfinite,
    where=lambda condition, yes, no: yes if condition else no,
    clip=lambda value, low, high: min(max(value, low or -math.inf), high or math.inf),
)
"""The array functions that `UpdateRule` needs, for Python's floats, on which NumPy's are slow."""


class Counters(NamedTuple):
    """The numbers that an engine carries from step to step."""

    updates: Scalar
    """The steps that were applied, not skipped."""
    loss_scale: Scalar
    streak: Scalar
    """The finite steps since a dynamic loss scale last changed."""

    def on_host(self) -> "Counters":
        return Counters(int(self.updates), float(self.loss_scale), int(self.streak))


class UpdateDecision(NamedTuple):
    """The decision on one step, with its mean loss, its unscaled gradient norm and the next counters."""

    loss: Scalar
    grad_norm: Scalar
    apply: Scalar
    """False if weights, optimizer state and EMA are to stay as they are."""
    divisor: Scalar
    """The number by which to divide the summed gradients, which averages, unscales and clips them."""
    counters: Counters


@dataclass(frozen=True)
class UpdateRule:
    """The settings that turn a step's summed gradients into an update, or into a skipped step."""

    max_grad_norm: float | None = None
    skip_non_finite: bool = True
    initial_scale: float = 1.0
    growth_interval: int | None = None
    """The finite steps after which the loss scale doubles. None keeps it fixed."""

    def initial_counters(self) -> Counters:
        return Counters(updates=0, loss_scale=self.initial_scale, streak=0)

    def mean_divisor(self, counters: Counters, fraction: Scalar) -> Scalar:
        """Return the divisor that makes the summed gradients those of the mean loss, before any clipping."""
        return counters.loss_scale * fraction

    def clip_and_check(
        self, xp: Any, counters: Counters, *, loss: Scalar, fraction: Scalar, norm: Scalar
    ) -> UpdateDecision:
        """Decide on a step with array operations alone, so that the host need not wait.

        `xp` is the framework's array module. Each micro-batch counts by a factor f, its weight divided by
        `StepBatch.weight`. `fraction` is the sum of f, `loss` the sum of f x mean loss, and `norm` the L2
        norm of the summed gradients of loss scale x f x mean loss.
        """
        divisor = self.mean_divisor(counters, fraction)
        loss, norm = loss / fraction, norm / divisor
        finite = xp.isfinite(loss) & xp.isfinite(norm)
        apply = finite if self.skip_non_finite else fraction > 0
        if self.max_grad_norm is not None:
            divisor = divisor * xp.clip((norm + 1e-6) / self.max_grad_norm, 1.0, None)
        scale, streak = counters.loss_scale, counters.streak
        if self.growth_interval is not None:
            grow = finite & (streak + 1 >= self.growth_interval)
            doubled, halved = xp.clip(scale * 2, None, MAX_LOSS_SCALE), xp.clip(scale / 2, 1.0, None)
            scale = xp.where(finite, xp.where(grow, doubled, scale), halved)
            streak = xp.where(grow, 0, xp.where(finite, streak + 1, 0))
        return UpdateDecision(loss, norm, apply, divisor, Counters(counters.updates + apply, scale, streak))
