"""Turns the predictions into metrics: their means over folds, and paired differences from a baseline."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from unified_trainer.report.reading import RESULTS_VERSION
from unified_trainer.report.scores import Row, summarise
from unified_trainer.utils.errors import quoted
from unified_trainer_lightning.experiments import Floats, log
from unified_trainer_lightning.experiments.custom_metrics import CustomMetric
from unified_trainer_lightning.experiments.metrics import WeightedMetrics, rows_by_regime
from unified_trainer_lightning.experiments.predictions import Predictions
from unified_trainer_lightning.experiments.stored import digest

Finished = Mapping[str, Mapping[int, Sequence[Mapping[str, Predictions]]]]
"""The finished predictions by model, fold, seed and split."""

_WEIGHTS_AT_A_TIME = 2**21
RESAMPLES = 1000
CUSTOM_RESAMPLES = 200
"""The user's metrics take a call for each resample. So few give a deviation, but no good percentile."""


class _FoldMetrics:
    """The metrics of one model on one fold, split and regime, as a mean over the seeds."""

    def __init__(self, seeds: Sequence[Predictions], mask: Any, custom: Sequence[CustomMetric]) -> None:
        self.rows = seeds[0].rows[mask]
        self.seed_metrics = [WeightedMetrics(seed.y[mask], seed.scores.take(mask), custom) for seed in seeds]

    def __call__(self, weights: Floats, max_custom: int | None = None) -> dict[str, Floats]:
        by_seed = [metrics(weights, max_custom) for metrics in self.seed_metrics]
        return {name: np.mean([values[name] for values in by_seed], 0) for name in by_seed[0]}


def compute_results(
    finished: Finished, folds: int, groups: pd.DataFrame, baseline: str | None, custom: Sequence[CustomMetric]
) -> list[Row]:
    """Return the rows of `results.json`. A fold's value is its mean over the seeds.

    `groups` has the group columns, by the file's records.
    """
    cells: dict[tuple[str, str], dict[str, dict[int, _FoldMetrics]]] = defaultdict(lambda: defaultdict(dict))
    for model, by_fold in finished.items():
        for split in ("test", "val"):
            for fold, seeds in by_fold.items():
                predictions = [seed[split] for seed in seeds]
                for regime, mask in rows_by_regime(predictions[0].regimes).items():
                    cells[split, regime][model][fold] = _FoldMetrics(predictions, mask, custom)
    if baseline and custom:
        log.info("Resampling your metrics %d times, for the intervals of the differences.", CUSTOM_RESAMPLES)
    rows: list[Row] = []
    bootstraps: dict[str, _Bootstrap] = {}
    for (split, regime), by_model in cells.items():
        model_rows = {model: _metric_rows(by_fold, folds, groups) for model, by_fold in by_model.items()}
        for same_metric in zip(*model_rows.values(), strict=True):
            summarise(same_metric)
        if split == "test" and baseline in by_model:
            # A regime often has the same rows as `all`.
            key = digest(*(cell.rows for by_fold in by_model.values() for cell in by_fold.values()))
            bootstrap = bootstraps.setdefault(key, _Bootstrap(by_model, groups))
            for model in (model for model in by_model if model != baseline):
                for row, baseline_row in zip(model_rows[model], model_rows[baseline], strict=True):
                    difference = bootstrap.difference(model, row, baseline, baseline_row)
                    row["difference"] = {"baseline": baseline, **difference}
        for model, metric_rows in model_rows.items():
            labels = {"model": model, "split": split, "regime": regime}
            rows += [labels | row | {"format_version": RESULTS_VERSION} for row in metric_rows]
    _warn_of_gaps(rows, finished, custom)
    return sorted(rows, key=lambda row: list(finished).index(row["model"]))


def _metric_rows(by_fold: Mapping[int, _FoldMetrics], folds: int, groups: pd.DataFrame) -> list[Row]:
    """Return a row for each metric of one model, with its value in each fold."""
    values = {fold: cell(np.ones((1, len(cell.rows)))) for fold, cell in by_fold.items()}
    fold_rows: list[Any] = [by_fold[fold].rows if fold in by_fold else [] for fold in range(folds)]
    sizes = {
        "rows": [len(rows) for rows in fold_rows],
        "groups": {name: [int(groups[name][rows].nunique()) for rows in fold_rows] for name in groups},
        "seeds": len(next(iter(by_fold.values())).seed_metrics),
        "missing_folds": [fold for fold in range(folds) if fold not in by_fold],
    }
    rows = []
    for metric in next(iter(values.values())):
        by_index = [_finite(values[fold][metric][0]) if fold in values else None for fold in range(folds)]
        rows.append({"metric": metric, "mean": None, "stderr": None, "folds": 0, "values": by_index, **sizes})
    return rows


def _warn_of_gaps(rows: Sequence[Row], finished: Finished, custom: Sequence[CustomMetric]) -> None:
    """Name the metrics that some rows do not define. What a model never gives is among the notes."""
    without = without_probabilities(finished)
    undefined = dict.fromkeys(
        f"{row['model']}: {row['metric']}/{row['split']}_{row['regime']}"
        for row in rows
        if row["folds"] + len(row["missing_folds"]) < len(row["values"])
        and (row["folds"] or row["model"] not in without)
    )
    if undefined:
        log.warning("In some folds these are undefined, and so null: %s.", quoted(undefined, 8))
    for metric in custom:
        if metric.problem and any(f": {metric.name}/" in name for name in undefined):
            log.warning("The metric `%s` said: %s", metric.name, metric.problem)


def without_probabilities(finished: Finished) -> list[str]:
    """Return the classifiers that give none in some fold."""
    models = []
    for model, by_fold in finished.items():
        tests = [seed["test"].scores for seeds in by_fold.values() for seed in seeds]
        if any(scores.classes and scores.probabilities is None for scores in tests):
            models.append(model)
    return models


class _Bootstrap:
    """Finds the 95% interval of a model's difference from the baseline, as a mean over folds.

    Each resample takes entire groups, the same for all models and folds. Two group columns are resampled
    independently, and a row counts by the product. Without groups, the rows are resampled.
    """

    def __init__(self, cells: Mapping[str, Mapping[int, _FoldMetrics]], groups: pd.DataFrame) -> None:
        self._cells, self._groups = cells, groups
        rows = [cell.rows for by_fold in cells.values() for cell in by_fold.values()]
        self._records = np.unique(np.concatenate(rows))
        self._resampled = cache(self._resample)

    def difference(self, model: str, row: Row, baseline: str, baseline_row: Row) -> Row:
        """Return how a model's `row` differs from the baseline's. It is null if either has no mean."""
        if row["mean"] is None or baseline_row["mean"] is None:
            return dict.fromkeys(("mean", "low", "high"))
        values, baseline_values = self._resampled(model), self._resampled(baseline)
        metric = row["metric"]
        folds = [fold for fold, value in enumerate(row["values"]) if value is not None]
        differences = [values[fold, metric] - baseline_values[fold, metric] for fold in folds]
        mean = row["mean"] - baseline_row["mean"]
        with warnings.catch_warnings(action="ignore"):  # A resample may not define the metric.
            resampled = np.nanmean(differences, 0)
            if len(resampled) == RESAMPLES:
                low, high = np.nanpercentile(resampled, [2.5, 97.5])
            else:
                low, high = mean + np.array([-1.96, 1.96]) * np.nanstd(resampled, ddof=1)
        return {"mean": mean, "low": _finite(low), "high": _finite(high)}

    def _resample(self, model: str) -> dict[tuple[int, str], Floats]:
        """Return the value in each resample, by fold and metric."""
        cells = self._cells[model]
        chunks: dict[tuple[int, str], list[Floats]] = defaultdict(list)
        columns = {fold: np.searchsorted(self._records, cell.rows) for fold, cell in cells.items()}
        left = CUSTOM_RESAMPLES
        for weights in self._weights():
            for fold, cell in cells.items():
                for metric, values in cell(weights[:, columns[fold]], left).items():
                    chunks[fold, metric].append(values)
            left = max(0, left - len(weights))
        return {key: np.concatenate(values) for key, values in chunks.items()}

    def _weights(self) -> Iterator[Floats]:
        """Yield the weights of the records as [resamples, records], the same at each call."""
        records, random = self._records, np.random.default_rng(0)
        group_codes = [pd.factorize(column[records], sort=True)[0] for _, column in self._groups.items()]
        step = max(1, _WEIGHTS_AT_A_TIME // len(records))
        for start in range(0, RESAMPLES, step):
            weights = np.ones((min(step, RESAMPLES - start), len(records)))
            for codes in group_codes or [np.arange(len(records))]:
                size = codes.max() + 1
                counts = [np.bincount(random.integers(size, size=size), minlength=size) for _ in weights]
                weights *= np.array(counts)[:, codes]
            yield weights


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
