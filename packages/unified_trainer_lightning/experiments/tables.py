"""The results as tables, for the terminal and in Markdown."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from unified_trainer_lightning.experiments.folds import ALL
from unified_trainer_lightning.experiments.results import Row

Cells = list[list[str]]


def as_markdown(rows: Sequence[Row]) -> str:
    parts = ["# Results\n\nEach cell is the mean over folds ± its standard error.\n"]
    for title, (head, *body) in _tables(rows, ("test", "val")):
        lines = [
            map(_escaped, head),
            ["---", *["---:"] * (len(head) - 1)],
            *(map(_escaped, one) for one in body),
        ]
        parts.append(f"## {_escaped(title)}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines))
    return "\n".join(parts)


def as_plain_text(rows: Sequence[Row]) -> str:
    parts = []
    for title, cells in _tables(rows, ("test",)):
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = ("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells)
        parts.append("\n".join([re.sub(r"[\x00-\x1f\x7f]", " ", title), *lines]))
    return "\n\n".join(parts)


def _tables(rows: Sequence[Row], splits: Sequence[str]) -> Iterator[tuple[str, Cells]]:
    by_set: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        by_set[row["split"], row["regime"]].append(row)
    for split in splits:
        regimes = [regime for own, regime in by_set if own == split]
        if len(regimes) == 2:  # The one regime is all rows.
            regimes.remove(ALL)
        for regime in regimes:
            own = by_set[split, regime]
            sizes = {"rows": own[0]["rows"]} | {
                f"groups of {name}": one for name, one in own[0]["groups"].items()
            }
            counts = ", ".join(
                f"{_span([one for one in each if one])} {name}" for name, each in sizes.items()
            )
            yield f"{split}, {regime}: {counts} in a fold", _cells(own, _mean, folds=True)
            if compared := [row for row in own if "difference" in row]:
                baseline = compared[0]["difference"]["baseline"]
                yield (
                    f"{split}, {regime}: the difference from {baseline}, with its 95% interval",
                    _cells(compared, _difference),
                )


def _cells(rows: Sequence[Row], show: Callable[[Row], str], *, folds: bool = False) -> Cells:
    by_model: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_model[row["model"]].append(row)
    head = ["model", *(row["metric"] for row in by_model[rows[0]["model"]]), *["folds"] * folds]
    return [head, *([model, *map(show, own), *[_folds(own[0])] * folds] for model, own in by_model.items())]


def _folds(row: Row) -> str:
    missing = row["missing_folds"]
    count = len(row["values"]) - len(missing)
    return f"{count} (without {', '.join(map(str, missing))})" if missing else str(count)


def _mean(row: Row) -> str:
    spread = "" if row["stderr"] is None else f" ± {_number(row['stderr'], row['mean'])}"
    is_partial = 0 < row["folds"] < len(row["values"]) - len(row["missing_folds"])
    return _number(row["mean"], row["mean"]) + spread + f" ({row['folds']} folds)" * is_partial


def _difference(row: Row) -> str:
    mean, low, high = (_number(row["difference"][name], row["mean"]) for name in ("mean", "low", "high"))
    return f"{mean} [{low}, {high}]"


def _number(value: Any, size: Any) -> str:
    """With the decimals that suit a number of this size."""
    if value is None:
        return "n/a"
    size = abs(size or 1)
    return f"{value:.2e}" if size < 1e-2 else f"{value:.{3 if size < 10 else 1 if size < 1e4 else 0}f}"


def _span(counts: Sequence[int]) -> str:
    return " to ".join(f"{one:,}" for one in sorted({min(counts), max(counts)}))


def _escaped(text: str) -> str:
    """An underscore within a word means nothing to Markdown."""
    return re.sub(r"([\\`*<>|&$~!]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
