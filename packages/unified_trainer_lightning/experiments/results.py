"""From the files of predictions to means over folds, and to paired differences."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.errors import listed
from unified_trainer_lightning.experiments.metrics import Floats, Scorer, rows_by_regime
from unified_trainer_lightning.experiments.predictions import Predicted
from unified_trainer_lightning.experiments.stored import FORMAT_VERSION

log = logging.getLogger("unified_trainer.experiments")

Row = dict[str, Any]
Finished = Mapping[str, Mapping[int, Sequence[Mapping[str, Predicted]]]]
"""By model, fold, seed and split."""

RESAMPLES, _CELLS_AT_A_TIME = 1000, 2**21


@dataclass(frozen=True)
class _Cell:
    """One model on one fold, split and regime."""

    rows: NDArray[np.int64]
    scorers: list[Scorer]
    """One for each seed."""

    def __call__(self, weights: Floats) -> dict[str, Floats]:
        found = [scorer(weights) for scorer in self.scorers]
        return {name: np.mean([one[name] for one in found], 0) for name in found[0]}


def results_of(finished: Finished, folds: int, groups: pd.DataFrame, baseline: str | None) -> list[Row]:
    """`groups` has the group columns, by the file's records. A fold's value is its mean over the seeds."""
    cells: dict[tuple[str, str, str], dict[int, _Cell]] = defaultdict(dict)
    for model, by_fold in finished.items():
        if missing := sorted(set(range(folds)) - set(by_fold)):
            log.warning("`%s` lacks the folds %s, so its means are over the others.", model, listed(missing))
        for split in ("test", "val"):
            for fold, seeds in by_fold.items():
                each = [one[split] for one in seeds]
                for regime, own in rows_by_regime(each[0].regimes).items():
                    scorers = [Scorer(one.y[own], one.scores[own]) for one in each]
                    cells[model, split, regime][fold] = _Cell(each[0].rows[own], scorers)
    rows = []
    for (model, split, regime), own_cells in cells.items():
        others = (
            cells.get((baseline or "", split, regime), {}) if model != baseline and split == "test" else {}
        )
        differences = _differences(own_cells, others, groups)
        for row in _rows(own_cells, folds, groups):
            more = {"difference": {"baseline": baseline, **differences[row["metric"]]}} if differences else {}
            rows.append(
                {
                    "model": model,
                    "split": split,
                    "regime": regime,
                    **row,
                    **more,
                    "format_version": FORMAT_VERSION,
                }
            )
    if undefined := [row for row in rows if row["folds"] + len(row["missing_folds"]) < folds]:
        names = dict.fromkeys(
            f"{row['model']}: {row['metric']}/{row['split']}_{row['regime']}" for row in undefined
        )
        log.warning("In some folds these are undefined, and so null: %s.", listed(names, 8))
    return rows


def _rows(by_fold: Mapping[int, _Cell], folds: int, groups: pd.DataFrame) -> list[Row]:
    values = {fold: cell(np.ones((1, len(cell.rows)))) for fold, cell in by_fold.items()}
    places: list[Any] = [by_fold[fold].rows if fold in by_fold else [] for fold in range(folds)]
    sizes = {
        "rows": [len(rows) for rows in places],
        "groups": {name: [int(column[rows].nunique()) for rows in places] for name, column in groups.items()},
        "seeds": len(next(iter(by_fold.values())).scorers),
        "missing_folds": [fold for fold in range(folds) if fold not in by_fold],
    }
    rows = []
    for metric in next(iter(values.values())):
        each = [_finite(values[fold][metric][0]) if fold in values else None for fold in range(folds)]
        known = [one for one in each if one is not None]
        stderr = float(np.std(known, ddof=1) / math.sqrt(len(known))) if len(known) > 1 else None
        mean = float(np.mean(known)) if known else None
        rows.append(
            {"metric": metric, "mean": mean, "stderr": stderr, "folds": len(known), "values": each, **sizes}
        )
    return rows


def _differences(
    own: Mapping[int, _Cell], other: Mapping[int, _Cell], groups: pd.DataFrame
) -> dict[str, Row]:
    """The mean over folds of a model's lead, and its 95% interval.

    Each resample draws whole groups, the same for both models and all folds. Two group columns are drawn
    apart, and a row counts by the product. Without groups, rows are drawn.
    """
    if not (folds := sorted(own.keys() & other.keys())):
        return {}
    records = np.unique(np.concatenate([own[fold].rows for fold in folds]))
    units = [pd.factorize(column[records], sort=True)[0] for _, column in groups.items()] or [
        np.arange(len(records))
    ]
    places = {fold: np.searchsorted(records, own[fold].rows) for fold in folds}

    def lead(weights: Floats) -> dict[str, Floats]:
        pairs = [[side[fold](weights[:, places[fold]]) for side in (own, other)] for fold in folds]
        return {name: np.nanmean([a[name] - b[name] for a, b in pairs], 0) for name in pairs[0][0]}

    def drawn(codes: NDArray[Any], count: int) -> Floats:
        size = codes.max() + 1
        return np.array(
            [np.bincount(random.integers(size, size=size), minlength=size) for _ in range(count)], float
        )[:, codes]

    random, step = np.random.default_rng(0), max(1, _CELLS_AT_A_TIME // len(records))
    counts = [min(step, RESAMPLES - start) for start in range(0, RESAMPLES, step)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A metric may be undefined.
        leads = [lead(np.prod([drawn(codes, count) for codes in units], 0)) for count in counts]
        found = {}
        for name, [mean] in lead(np.ones((1, len(records)))).items():
            low, high = np.nanpercentile(np.concatenate([one[name] for one in leads]), [2.5, 97.5])
            found[name] = {"mean": _finite(mean), "low": _finite(low), "high": _finite(high)}
    return found


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
