"""An experiment's scores as tables of text, the same in a terminal, in Markdown and on a page."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Row = dict[str, Any]
Cells = list[list[str]]

LEGEND = "Each cell is the mean over folds ± its standard error."
_WITHOUT_A_UNIT = ("balanced_accuracy", "accuracy", "auroc", "f1", "precision", "recall", "r2")
_ROUNDING_ERROR = 1e-9
"""A score this much smaller than the others of its column is shown as the zero that it stands for."""


def summarise(column: Sequence[Row]) -> None:
    """Set the mean and the standard error in each model's row of one metric.

    All means are over the same folds. A model that lacks a value in a fold where another has one gets none.
    """
    compared = {fold for row in column for fold, value in enumerate(row["values"]) if value is not None}
    for row in column:
        known = [value for value in row["values"] if value is not None]
        row["folds"] = len(known)
        if len(known) < len(compared):
            known = []
        row["mean"] = statistics.fmean(known) if known else None
        row["stderr"] = statistics.stdev(known) / math.sqrt(len(known)) if len(known) > 1 else None


def score_tables(rows: Sequence[Row], splits: Sequence[str]) -> Iterator[tuple[str, Cells]]:
    """Yield the title and the cells of each table, from the rows of `results.json`."""
    for split in splits:
        by_regime = _grouped([row for row in rows if row["split"] == split], "regime")
        if len(by_regime) == 2:  # The one regime is all rows.
            del by_regime["all"]
        for regime, regime_rows in by_regime.items():
            for title, cells in _tables_of_set(regime_rows):
                yield f"{split}, {regime}: {title}", cells


def _tables_of_set(rows: Sequence[Row]) -> Iterator[tuple[str, Cells]]:
    fullest = min(rows, key=lambda row: len(row["missing_folds"]))
    sizes = [f"{_span(fullest['rows'])} rows"]
    sizes += [f"{_span(counts)} groups of {name}" for name, counts in fullest["groups"].items()]
    yield f"{', '.join(sizes)} in a fold", _cells(rows, _mean, folds=True)
    if shared := _on_shared_folds(rows):
        yield "only the folds that all models have", _cells(shared, _mean, folds=True)
    if compared := [row for row in rows if "difference" in row]:
        baseline = compared[0]["difference"]["baseline"]
        yield f"the difference from {baseline}, with its 95% interval", _cells(compared, difference_text)


def _on_shared_folds(rows: Sequence[Row]) -> list[Row]:
    """Return the rows without the folds that any model lacks, if the models differ in that and share some."""
    lacking = {tuple(row["missing_folds"]) for row in rows}
    missing = sorted(set().union(*lacking))
    if len(lacking) == 1 or len(missing) == len(rows[0]["values"]):
        return []
    shared = []
    for row in rows:
        values = [None if fold in missing else value for fold, value in enumerate(row["values"])]
        shared.append(row | {"values": values, "missing_folds": missing})
    for column in _grouped(shared, "metric").values():
        summarise(column)
    return shared


def _grouped(rows: Sequence[Row], name: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[name]].append(row)
    return groups


def _cells(rows: Sequence[Row], show: Callable[[Row, Sequence[Row]], str], *, folds: bool = False) -> Cells:
    by_metric = _grouped(rows, "metric")
    cells = [["model", *by_metric, "folds"]]
    for model, scores in _grouped(rows, "model").items():
        cells.append([model, *(show(row, by_metric[row["metric"]]) for row in scores), _folds(scores[0])])
    return cells if folds else [line[:-1] for line in cells]


def _folds(row: Row) -> str:
    missing = row["missing_folds"]
    count = len(row["values"]) - len(missing)
    return f"{count} (without {', '.join(map(str, missing))})" if missing else str(count)


def _mean(row: Row, column: Sequence[Row]) -> str:
    is_partial = 0 < row["folds"] < len(row["values"]) - len(row["missing_folds"])
    return mean_text(row, column) + (f" ({row['folds']} folds)" if is_partial else "")


def _span(counts: Sequence[int]) -> str:
    counts = [count for count in counts if count]
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def mean_text(row: Row, column: Sequence[Row]) -> str:
    """Return a mean and its standard error, as in `0.857 ± 0.012`. `column` has every model's row."""
    size = _size(row, column)
    spread = "" if row["stderr"] is None else f" ± {_number(row['stderr'], size)}"
    return _number(row["mean"], size) + spread


def difference_text(row: Row, column: Sequence[Row]) -> str:
    """Return the difference from the baseline and its interval, as in `0.071 [0.020, 0.122]`."""
    numbers = [row["difference"][name] for name in ("mean", "low", "high")]
    if numbers[0] is None:
        return "n/a"
    size = max(_size(row, column), abs(numbers[0]))
    return "{} [{}, {}]".format(*(_number(number, size) for number in numbers))


def _size(row: Row, column: Sequence[Row]) -> float:
    """Return the magnitude that decides how many decimals a cell has."""
    size = abs(row["mean"] or 0)
    if row["metric"] in _WITHOUT_A_UNIT:
        return max(size, 1)
    largest = max(abs(other["mean"] or 0) for other in (row, *column))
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
