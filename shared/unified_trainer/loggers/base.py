"""The interface of a logger, and the forms of a row."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
"""A training row has `step` and `loss`; an evaluation row has `step` and names that start with `eval_`."""


class Logger:
    """A destination for rows. A subclass overrides what it needs."""

    def log(self, row: Row) -> None:
        """Take the row of a log step or of an evaluation."""

    def log_samples(self, rows: Sequence[Row]) -> None:
        """Take one step's samples, each with `step`, `prompt`, `completion` and `is_cut_off`."""

    def advance(self, step: int, weight: float) -> None:
        """Note any step, logged or not, with its tokens or rows."""

    def flush(self) -> None:
        """Make the rows so far durable, before a save."""

    def close(self) -> None:
        """Release all resources, however the run has ended."""


def completion_of(sample: Row) -> str:
    """Return a sample's text, or the reason why it has none."""
    return "(The output was not finite.)" if sample["completion"] is None else sample["completion"]


def finite_or_null(row: Row) -> dict[str, Any]:
    """Return the row with None for NaN and infinity, which strict JSON lacks."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def numbers(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "step" and isinstance(value, int | float)}


def scalars(row: Row) -> dict[str, float]:
    """Return a row's numbers under the names that dashboards group by: `train/loss`, `eval/loss`."""
    return {
        name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
        for name, value in numbers(row).items()
    }
