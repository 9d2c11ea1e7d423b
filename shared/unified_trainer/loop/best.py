"""The best evaluation so far, and patience."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from unified_trainer.errors import InputError, listed


@dataclass(frozen=True)
class Best:
    metric: str
    greater_is_better: bool
    data: str
    """The identity of the validation data. Values from other data do not compare."""
    value: float | None = None
    step: int | None = None
    stale: int = 0
    """Evaluations in a row without a new best."""

    @classmethod
    def of(cls, metric: str, greater_is_better: bool | None, data: str = "") -> "Best":
        """Without a direction, a loss and its like are to fall, and anything else is to rise."""
        falls = metric.endswith(("loss", "perplexity", "bits_per_byte"))
        return cls(metric, not falls if greater_is_better is None else greater_is_better, data)

    @property
    def improved(self) -> bool:
        """Whether the latest evaluation is the best."""
        return self.value is not None and not self.stale

    def after(self, step: int, metrics: Mapping[str, float], min_delta: float = 0.0) -> "Best":
        """A value that is not finite is never the best, and a tie keeps the earlier one."""
        if self.metric not in metrics:
            raise InputError(
                f"`metric_for_best_model` is `{self.metric}`, but the evaluation at step {step} gave only "
                f"{listed(metrics)}. Name one of these."
            )
        value, sign = metrics[self.metric], 1 if self.greater_is_better else -1
        if math.isfinite(value) and (self.value is None or sign * (value - self.value) > min_delta):
            return replace(self, value=value, step=step, stale=0)
        return replace(self, stale=self.stale + 1)

    def exhausts(self, patience: int | None) -> bool:
        return patience is not None and self.stale >= max(1, patience)

    def measures_like(self, other: "Best") -> bool:
        return replace(self, value=other.value, step=other.step, stale=other.stale) == other
