"""An experiment's scores as text, the same in a terminal, in Markdown and on a page."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

_WITHOUT_A_UNIT = ("balanced_accuracy", "accuracy", "auroc", "f1", "precision", "recall", "r2")
_ROUNDING_ERROR = 1e-9
"""A score this much smaller than its rivals' is shown as the zero that it stands for."""


def mean_text(row: Row, rivals: Sequence[Row]) -> str:
    """Return a mean and its standard error, as in `0.857 ± 0.012`. `rivals` has the rows of its column."""
    size = _size(row, rivals)
    spread = "" if row["stderr"] is None else f" ± {_number(row['stderr'], size)}"
    return _number(row["mean"], size) + spread


def difference_text(row: Row, rivals: Sequence[Row]) -> str:
    """Return the difference from the baseline and its interval, as in `0.071 [0.020, 0.122]`."""
    numbers = [row["difference"][name] for name in ("mean", "low", "high")]
    if numbers[0] is None:
        return "n/a"
    size = max(_size(row, rivals), abs(numbers[0]))
    return "{} [{}, {}]".format(*(_number(number, size) for number in numbers))


def _size(row: Row, rivals: Sequence[Row]) -> float:
    """Return the magnitude that decides how many decimals a cell has."""
    size = abs(row["mean"] or 0)
    if row["metric"] in _WITHOUT_A_UNIT:
        return max(size, 1)
    largest = max(abs(rival["mean"] or 0) for rival in (row, *rivals))
    size = max(size, row["stderr"] or 0)
    return size if size > _ROUNDING_ERROR * largest else largest or 1


def _number(value: float | None, size: float) -> str:
    """Write a number with the decimals, or the exponent, that suit one of this size."""
    if value is None:
        return "n/a"
    if not 1e-4 <= size < 1e9:
        exponent = math.floor(math.log10(size))
        return f"{value / 10.0**exponent:z.2f}e{exponent}"
    if size < 1e-2:
        return f"{value:z.{2 - math.floor(math.log10(size))}f}"
    return f"{value:z.{3 if size < 10 else 1 if size < 1e4 else 0}f}"
