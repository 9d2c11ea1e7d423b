"""Computes an experiment's metrics.

The built-in ones are scikit-learn's, but for many weightings of the rows at once, as a bootstrap needs them.
NaN stands for a metric that the rows do not define, or that the model cannot give.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer_lightning.experiments import Floats
from unified_trainer_lightning.experiments.custom_metrics import CustomMetric
from unified_trainer_lightning.experiments.folds import ALL
from unified_trainer_lightning.experiments.predictions import Scores

CLASSIFICATION = ("balanced_accuracy", "accuracy", "auroc", "f1", "precision", "recall", "loss")
REGRESSION = ("rmse", "mae", "r2", "loss")


class WeightedMetrics:
    """Computes every metric of one set of predictions, under any weightings of the rows."""

    def __init__(self, y: NDArray[Any], scores: Scores, custom: Sequence[CustomMetric] = ()) -> None:
        self._y, self._scores, self._custom = y, scores, custom
        self._ranks: list[NDArray[Any]] = []
        self._losses = np.full(len(y), np.nan)
        if (ranking := scores.ranking) is not None:
            positives = [1] if scores.classes == 2 else range(scores.classes)
            for label in positives:
                self._ranks.append(2 * np.unique(ranking[:, label], return_inverse=True)[1] + (y == label))
        if scores.probabilities is not None:
            tiny = np.finfo(float).eps
            self._losses = -np.log(np.clip(scores.probabilities[np.arange(len(y)), y], tiny, 1 - tiny))

    def __call__(self, weights: Floats, max_custom: int | None = None) -> dict[str, Floats]:
        """Return each metric for each row of `weights`, which has counts as [weightings, rows].

        The user's metrics are slow, so they get only the first `max_custom` weightings.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            built_in = self._classification(weights) if self._scores.classes else self._regression(weights)
        return built_in | self._custom_metrics(weights[:max_custom])

    def unweighted(self) -> dict[str, float]:
        metrics = self(np.ones((1, len(self._y))))
        is_finite = self._scores.is_finite()
        return {name: float(values[0]) if is_finite else np.nan for name, values in metrics.items()}

    def _custom_metrics(self, weights: Floats) -> dict[str, Floats]:
        """Return the user's metrics. They need not take weights, so each row is repeated by its count."""
        values = {metric.name: np.full(len(weights), np.nan) for metric in self._custom}
        if not (self._custom and self._scores.is_finite()):
            return values
        for index, counts in enumerate(weights):
            rows = np.repeat(np.arange(len(counts)), counts.astype(int))
            if len(rows):
                y, scores = self._y[rows], self._scores.take(rows)
                for metric in self._custom:
                    values[metric.name][index] = metric(y, scores)
        return values

    def _regression(self, weights: Floats) -> dict[str, Floats]:
        total = weights.sum(1)
        errors = self._scores.predicted - self._y
        centred = self._y - self._y.mean()
        mse = weights @ errors**2 / total
        variance = weights @ centred**2 / total - (weights @ centred / total) ** 2
        r2 = np.where((variance > 0) & (np.ptp(centred) > 0), 1 - mse / variance, np.nan)
        return {"rmse": np.sqrt(mse), "mae": weights @ abs(errors) / total, "r2": r2, "loss": mse}

    def _classification(self, weights: Floats) -> dict[str, Floats]:
        count, total = self._scores.classes, weights.sum(1)
        cells = self._y * count + self._scores.predicted
        confusion = _weighted_counts(weights, cells, count**2).reshape(-1, count, count)
        correct, true, predicted = confusion.diagonal(0, 1, 2), confusion.sum(2), confusion.sum(1)

        def average(by_class: Floats) -> Floats:
            # As in scikit-learn, a macro average is over the classes that occur, and takes 0 / 0 for 0.
            return by_class[:, 1] if count == 2 else np.nansum(by_class, 1) / (true + predicted > 0).sum(1)

        return {
            "balanced_accuracy": np.nansum(correct / true, 1) / (true > 0).sum(1),
            "accuracy": correct.sum(1) / total,
            "auroc": np.mean([_auroc(weights, ranks) for ranks in self._ranks] or [total * np.nan], 0),
            "f1": average(2 * correct / (true + predicted)),
            "precision": average(correct / predicted),
            "recall": average(correct / true),
            "loss": weights @ self._losses / total,
        }


def _auroc(weights: Floats, ranks: NDArray[Any]) -> Floats:
    """Return the AUROC, where a tie counts half. `ranks` is twice a row's rank, plus 1 if it is positive."""
    counts = _weighted_counts(weights, ranks, (ranks.max() | 1) + 1)
    negatives, positives = counts[:, ::2], counts[:, 1::2]
    return (positives * (negatives.cumsum(1) - negatives / 2)).sum(1) / (positives.sum(1) * negatives.sum(1))


def _weighted_counts(weights: Floats, codes: NDArray[Any], size: int) -> Floats:
    """Return the total weight of each code, as [weightings, size]."""
    bins = codes + size * np.arange(len(weights))[:, None]
    return np.bincount(bins.ravel(), weights.ravel(), size * len(weights)).reshape(-1, size).astype(float)


def rows_by_regime(regimes: NDArray[np.object_]) -> Mapping[str, Any]:
    """Return an index of each regime's rows, and one of all rows."""
    return {ALL: slice(None)} | {name: regimes == name for name in sorted(set(regimes) - {ALL})}


def named_metrics(
    split: str, y: NDArray[Any], scores: Scores, regimes: NDArray[Any], custom: Sequence[CustomMetric]
) -> dict[str, float]:
    """Return each metric as `<metric>/<split>_<regime>`. `regimes` has each row's regime."""
    return {
        f"{name}/{split}_{regime}": value
        for regime, rows in rows_by_regime(regimes).items()
        for name, value in WeightedMetrics(y[rows], scores.take(rows), custom).unweighted().items()
    }
