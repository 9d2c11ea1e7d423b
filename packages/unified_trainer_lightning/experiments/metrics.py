"""scikit-learn's metrics, for many weightings of the rows at once. A bootstrap needs that, and it is quick.

NaN stands for a metric that the rows do not define, or that the model cannot give.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.loop.best import Best, direction_of
from unified_trainer_lightning.experiments.folds import ALL
from unified_trainer_lightning.experiments.own_metrics import OwnMetric
from unified_trainer_lightning.experiments.scores import Floats, Scores

CLASSIFICATION = ("balanced_accuracy", "accuracy", "auroc", "f1", "precision", "recall", "loss")
REGRESSION = ("rmse", "mae", "r2", "loss")


def best_of(monitor: str, own: Sequence[OwnMetric]) -> Best:
    """Return the start of a search for the best value of `<metric>/val_<regime>`."""
    name = monitor.partition("/")[0]
    directions = (metric.greater_is_better for metric in own if metric.name == name)
    return Best.of(monitor, next(directions, direction_of(name)))


class Scorer:
    def __init__(self, y: NDArray[Any], scores: Scores, own: Sequence[OwnMetric] = ()) -> None:
        self._y, self._scores, self._own = y, scores, own
        self._ranks: list[NDArray[Any]] = []
        self._losses = np.full(len(y), np.nan)
        if (ranking := scores.ranking) is not None:
            for at in [1] if scores.classes == 2 else range(scores.classes):
                self._ranks.append(2 * np.unique(ranking[:, at], return_inverse=True)[1] + (y == at))
        if scores.probabilities is not None:
            tiny = np.finfo(float).eps
            self._losses = -np.log(np.clip(scores.probabilities[np.arange(len(y)), y], tiny, 1 - tiny))

    def __call__(self, weights: Floats, most_own: int | None = None) -> dict[str, Floats]:
        """Return each metric for each row of `weights`, which has counts as [weightings, rows].

        The user's metrics are slow, so they get only the first `most_own` weightings.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            found = self._of_classes(weights) if self._scores.classes else self._of_values(weights)
        return found | self._of_own(weights[:most_own])

    def plain(self) -> dict[str, float]:
        found = self(np.ones((1, len(self._y))))
        is_finite = self._scores.is_finite()
        return {name: float(values[0]) if is_finite else np.nan for name, values in found.items()}

    def _of_own(self, weights: Floats) -> dict[str, Floats]:
        """A user's function need not take weights, so it sees each row as often as its weight says."""
        found = {metric.name: np.full(len(weights), np.nan) for metric in self._own}
        for at, counts in enumerate(weights if self._own and self._scores.is_finite() else ()):
            if len(rows := np.repeat(np.arange(len(counts)), counts.astype(int))):
                y, scores = self._y[rows], self._scores.only(rows)
                for metric in self._own:
                    found[metric.name][at] = metric(y, scores)
        return found

    def _of_values(self, weights: Floats) -> dict[str, Floats]:
        errors, y, total = self._scores.predicted - self._y, self._y - self._y.mean(), weights.sum(1)
        squares, variance = weights @ errors**2 / total, weights @ y**2 / total - (weights @ y / total) ** 2
        r2 = np.where((variance > 0) & (np.ptp(y) > 0), 1 - squares / variance, np.nan)
        return dict(
            zip(REGRESSION, (np.sqrt(squares), weights @ abs(errors) / total, r2, squares), strict=True)
        )

    def _of_classes(self, weights: Floats) -> dict[str, Floats]:
        count, total = self._scores.classes, weights.sum(1)
        cells = self._y * count + self._scores.predicted
        confusion = _sums(weights, cells, count**2).reshape(-1, count, count)
        right, true, said = confusion.diagonal(0, 1, 2), confusion.sum(2), confusion.sum(1)
        each = (2 * right / (true + said), right / said, right / true)
        # As in scikit-learn, a macro average is over the classes that occur, and takes 0 / 0 for 0.
        averaged = [one[:, 1] if count == 2 else np.nansum(one, 1) / (true + said > 0).sum(1) for one in each]
        auroc = np.mean([_auroc(weights, ranks) for ranks in self._ranks] or [total * np.nan], 0)
        balanced, loss = np.nansum(each[2], 1) / (true > 0).sum(1), weights @ self._losses / total
        return dict(
            zip(CLASSIFICATION, (balanced, right.sum(1) / total, auroc, *averaged, loss), strict=True)
        )


def _auroc(weights: Floats, ranks: NDArray[Any]) -> Floats:
    """`ranks` is twice the rank of a row's score, plus 1 for a row of the class. A tie counts half."""
    sums = _sums(weights, ranks, (ranks.max() | 1) + 1)
    others, own = sums[:, ::2], sums[:, 1::2]
    return (own * (others.cumsum(1) - others / 2)).sum(1) / (own.sum(1) * others.sum(1))


def _sums(weights: Floats, codes: NDArray[Any], size: int) -> Floats:
    """For each weighting, the weight of each code."""
    places = codes + size * np.arange(len(weights))[:, None]
    return np.bincount(places.ravel(), weights.ravel(), size * len(weights)).reshape(-1, size).astype(float)


def rows_by_regime(regimes: NDArray[np.object_]) -> Mapping[str, Any]:
    """An index for each, and one for all of them together."""
    return {ALL: slice(None)} | {name: regimes == name for name in sorted(set(regimes) - {ALL})}


def rows_within(regimes: Mapping[str, Any], count: int) -> Mapping[str, Any]:
    """For only the first rows."""
    return {
        name: rows if name == ALL else rows[:count]
        for name, rows in regimes.items()
        if name == ALL or rows[:count].any()
    }


def named_metrics(
    split: str, y: NDArray[Any], scores: Scores, regimes: Mapping[str, Any], own: Sequence[OwnMetric]
) -> dict[str, float]:
    """Return each metric as `<metric>/<split>_<regime>`."""
    return {
        f"{name}/{split}_{regime}": value
        for regime, rows in regimes.items()
        for name, value in Scorer(y[rows], scores.only(rows), own).plain().items()
    }
