"""From the files of predictions to means over folds, and to paired differences."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.report.scores import Row, summarise
from unified_trainer.utils.errors import listed
from unified_trainer_lightning.experiments.metrics import Scorer, rows_by_regime
from unified_trainer_lightning.experiments.own_metrics import OwnMetric
from unified_trainer_lightning.experiments.predictions import Predicted
from unified_trainer_lightning.experiments.scores import Floats
from unified_trainer_lightning.experiments.stored import RESULTS_VERSION, digest

log = logging.getLogger("unified_trainer.experiments")

Finished = Mapping[str, Mapping[int, Sequence[Mapping[str, Predicted]]]]
"""By model, fold, seed and split."""

RESAMPLES, _CELLS_AT_A_TIME = 1000, 2**21
OWN_RESAMPLES = 200
"""For the user's metrics, which take a call each. So few give a deviation, but no good percentile."""


@dataclass(frozen=True)
class _Cell:
    """One model on one fold, split and regime."""

    rows: NDArray[np.int64]
    scorers: list[Scorer]
    """One for each seed."""

    def __call__(self, weights: Floats, most_own: int | None = None) -> dict[str, Floats]:
        found = [scorer(weights, most_own) for scorer in self.scorers]
        return {name: np.mean([one[name] for one in found], 0) for name in found[0]}


def results_of(
    finished: Finished,
    folds: int,
    groups: pd.DataFrame,
    baseline: str | None,
    own_metrics: Sequence[OwnMetric],
) -> list[Row]:
    """Return the rows of `results.json`. A fold's value is its mean over the seeds.

    `groups` has the group columns, by the file's records.
    """
    cells: dict[tuple[str, str], dict[str, dict[int, _Cell]]] = defaultdict(lambda: defaultdict(dict))
    for model, by_fold in finished.items():
        for split in ("test", "val"):
            for fold, seeds in by_fold.items():
                each = [seed[split] for seed in seeds]
                for regime, own in rows_by_regime(each[0].regimes).items():
                    scorers = [Scorer(seed.y[own], seed.scores.only(own), own_metrics) for seed in each]
                    cells[split, regime][model][fold] = _Cell(each[0].rows[own], scorers)
    if baseline and own_metrics:
        log.info("Resampling your metrics %d times, for the intervals of the differences.", OWN_RESAMPLES)
    rows: list[Row] = []
    bootstraps: dict[str, _Bootstrap] = {}
    for (split, regime), by_model in cells.items():
        found = {model: _rows(own_cells, folds, groups) for model, own_cells in by_model.items()}
        for rivals in zip(*found.values(), strict=True):
            summarise(rivals)
        if split == "test" and baseline in by_model:
            # A regime often has the same rows as `all`.
            key = digest(*(cell.rows for own_cells in by_model.values() for cell in own_cells.values()))
            bootstrap = bootstraps.setdefault(key, _Bootstrap(by_model, groups))
            for model in filter(lambda model: model != baseline, by_model):
                for row, theirs in zip(found[model], found[baseline], strict=True):
                    lead = bootstrap.difference(model, row, baseline, theirs)
                    row["difference"] = {"baseline": baseline, **lead}
        for model, own_rows in found.items():
            place = {"model": model, "split": split, "regime": regime}
            rows += [place | row | {"format_version": RESULTS_VERSION} for row in own_rows]
    _warn_of_gaps(rows, finished, own_metrics)
    return sorted(rows, key=lambda row: list(finished).index(row["model"]))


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
        rows.append({"metric": metric, "mean": None, "stderr": None, "folds": 0, "values": each, **sizes})
    return rows


def _warn_of_gaps(rows: Sequence[Row], finished: Finished, own_metrics: Sequence[OwnMetric]) -> None:
    """Name the metrics that some rows do not define. What a model never gives is among the notes."""
    without = without_probabilities(finished)
    undefined = dict.fromkeys(
        f"{row['model']}: {row['metric']}/{row['split']}_{row['regime']}"
        for row in rows
        if row["folds"] + len(row["missing_folds"]) < len(row["values"])
        and (row["folds"] or row["model"] not in without)
    )
    if undefined:
        log.warning("In some folds these are undefined, and so null: %s.", listed(undefined, 8))
    for metric in own_metrics:
        if metric.problem and any(f": {metric.name}/" in name for name in undefined):
            log.warning("The metric `%s` said: %s", metric.name, metric.problem)


def without_probabilities(finished: Finished) -> list[str]:
    """Return the classifiers that give none in some fold."""
    found = []
    for model, by_fold in finished.items():
        each = [seed["test"].scores for seeds in by_fold.values() for seed in seeds]
        if any(scores.classes and scores.probabilities is None for scores in each):
            found.append(model)
    return found


class _Bootstrap:
    """Finds the 95% interval of a model's lead, as a mean over folds.

    Each resample draws whole groups, the same for all models and folds. Two group columns are drawn apart,
    and a row counts by the product. Without groups, rows are drawn.
    """

    def __init__(self, cells: Mapping[str, Mapping[int, _Cell]], groups: pd.DataFrame) -> None:
        self._cells, self._groups = cells, groups
        self._records = np.unique(
            np.concatenate([cell.rows for own in cells.values() for cell in own.values()])
        )
        self._known: dict[str, dict[int, dict[str, Floats]]] = {}

    def difference(self, model: str, row: Row, baseline: str, theirs: Row) -> Row:
        """Return the lead of a model's `row` over the baseline's. It is null if either has no mean."""
        if row["mean"] is None or theirs["mean"] is None:
            return dict.fromkeys(("mean", "low", "high"))
        ours, others = self._resampled(model), self._resampled(baseline)
        folds = [fold for fold, value in enumerate(row["values"]) if value is not None]
        leads = [ours[fold][row["metric"]] - others[fold][row["metric"]] for fold in folds]
        mean = row["mean"] - theirs["mean"]
        with warnings.catch_warnings(action="ignore"):  # A resample may not define the metric.
            resampled = np.nanmean(leads, 0)
            if len(resampled) == RESAMPLES:
                low, high = np.nanpercentile(resampled, [2.5, 97.5])
            else:
                low, high = mean + np.array([-1.96, 1.96]) * np.nanstd(resampled, ddof=1)
        return {"mean": mean, "low": _finite(low), "high": _finite(high)}

    def _resampled(self, model: str) -> dict[int, dict[str, Floats]]:
        """Return each metric in each resample, by fold."""
        if model not in self._known:
            cells = self._cells[model]
            parts: dict[int, list[dict[str, Floats]]] = defaultdict(list)
            places = {fold: np.searchsorted(self._records, cell.rows) for fold, cell in cells.items()}
            left = OWN_RESAMPLES
            for weights in self._weights():
                for fold, cell in cells.items():
                    parts[fold].append(cell(weights[:, places[fold]], left))
                left = max(0, left - len(weights))
            self._known[model] = {
                fold: {name: np.concatenate([part[name] for part in own]) for name in own[0]}
                for fold, own in parts.items()
            }
        return self._known[model]

    def _weights(self) -> Iterator[Floats]:
        """Yield the weights of the records as [resamples, records], the same at each call."""
        records, random = self._records, np.random.default_rng(0)
        units = [pd.factorize(column[records], sort=True)[0] for _, column in self._groups.items()]
        step = max(1, _CELLS_AT_A_TIME // len(records))
        for start in range(0, RESAMPLES, step):
            weights = np.ones((min(step, RESAMPLES - start), len(records)))
            for codes in units or [np.arange(len(records))]:
                size = codes.max() + 1
                drawn = [np.bincount(random.integers(size, size=size), minlength=size) for _ in weights]
                weights *= np.array(drawn)[:, codes]
            yield weights


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
