"""The best evaluation so far, and patience."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace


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

    def after(self, step: int, metrics: Mapping[str, float]) -> "Best":
        """A value that is not finite is never the best, and a tie keeps the earlier one."""
        value, sign = metrics[self.metric], 1 if self.greater_is_better else -1
        if math.isfinite(value) and (self.value is None or sign * value > sign * self.value):
            return replace(self, value=value, step=step, stale=0)
        return replace(self, stale=self.stale + 1)

    def exhausts(self, patience: int | None) -> bool:
        return patience is not None and self.stale >= max(1, patience)

    def measures_like(self, other: "Best") -> bool:
        return replace(self, value=other.value, step=other.step, stale=other.stale) == other
