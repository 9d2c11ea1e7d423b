"""What the loop asks of a logger."""

import math
from collections.abc import Mapping
from typing import Any

Row = Mapping[str, Any]
"""A training row has `step` and `loss`; an evaluation row has `step` and names that start with `eval_`."""


class Logger:
    """A subclass overrides what it needs."""

    def log(self, row: Row) -> None:
        """Called at each log step and after each evaluation."""

    def advance(self, step: int, weight: float) -> None:
        """Called after every step, logged or not, with its tokens or rows."""

    def flush(self) -> None:
        """Called before each save."""

    def close(self) -> None:
        """Called once, however the run ends."""


def finite_or_null(row: Row) -> dict[str, Any]:
    """Strict JSON has no NaN or infinity."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def numbers(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "step" and isinstance(value, int | float)}


def scalars(row: Row) -> dict[str, float]:
    """A row's numbers under the names that dashboards group by: `train/loss`, `eval/loss`."""
    return {
        name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
        for name, value in numbers(row).items()
    }
