"""Finds features that give the target away."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.feature_extraction.text import CountVectorizer

from unified_trainer_lightning.experiments import Indices
from unified_trainer_lightning.experiments.dataset import TabularData

_ALMOST_PERFECT = 0.95
"""The balanced accuracy, or the R², from which a feature counts as a leak."""
_FOLDS = 5
_MIN_ROWS = 20
_MAX_ROWS = 3000

Guess = Callable[[Any, NDArray[Any], Any, bool], NDArray[Any]]
"""Predicts from a feature's training values, their targets, new values, and whether targets are classes."""


def find_leaks(dataset: TabularData) -> list[str]:
    """Return a sentence for each feature that alone predicts the target almost perfectly.

    A feature is scored on held-out rows, or groups, of a sample of the table.
    """
    random = np.random.default_rng(0)
    rows = _sample(dataset, random)
    if len(rows) < _MIN_ROWS:
        return []
    table, y = dataset.table.iloc[rows], dataset.y[rows]
    has_classes = bool(dataset.classes)
    group_codes = [pd.factorize(table[name])[0] for name in dataset.groups] or [np.arange(len(rows))]
    partitions = [random.permutation(codes.max() + 1)[codes] % _FOLDS for codes in group_codes]
    targets = [y] if has_classes else [y, pd.Series(y).rank().to_numpy()]  # Ranks tame a long tail.
    notes = []
    for name, kind in dataset.kinds.items():
        score, is_ranked = max(
            (min(_score(guess, values, target, ids, has_classes) for ids in partitions), target is not y)
            for guess, values in _guessers(table[name], kind)
            for target in targets
        )
        if score >= _ALMOST_PERFECT:
            r2 = "an R² of ranks" if is_ranked else "an R²"
            metric = "a balanced accuracy" if has_classes else r2
            notes.append(
                f"The feature `{name}` alone predicts the target almost perfectly, with {metric} of "
                f"{score:.3f} on held-out rows. If it is not known before the target is, leave it out."
            )
    return notes


def _sample(dataset: TabularData, random: np.random.Generator) -> Indices:
    """Return a sample of rows, with the same limit for each class. One too rare to be learnt is left out."""
    rows = random.permutation(len(dataset.y))
    if not dataset.classes:
        return rows[:_MAX_ROWS]
    y = dataset.y[rows]
    is_common = np.bincount(dataset.y) >= _FOLDS
    rank_in_class = pd.Series(y).groupby(y).cumcount().to_numpy()
    is_taken = is_common[y] & (rank_in_class < max(_MIN_ROWS, _MAX_ROWS // len(dataset.classes)))
    return rows[is_taken] if is_common.sum() > 1 else rows[:0]


def _guessers(column: pd.Series, kind: str) -> Iterator[tuple[Guess, Any]]:
    """Yield each way to guess the target from a feature, with the values that it takes."""
    if kind in ("number", "date"):  # A gap is a value of its own, far from all others.
        yield _by_nearest, np.nan_to_num(column.to_numpy(float), nan=1e300)
        return
    yield _by_label, pd.factorize(column)[0]
    if kind == "text":
        words = CountVectorizer(binary=True, token_pattern=r"\w+|^$", max_features=2000)
        yield _by_words, words.fit_transform([*column.str[:2000], ""])[:-1]


def _score(guess: Guess, values: Any, y: NDArray[Any], fold_ids: NDArray[Any], has_classes: bool) -> float:
    """Return the cross-validated balanced accuracy or R² of one way to guess the target."""
    guessed = np.empty(len(y))
    for fold_id in np.unique(fold_ids):
        held_out = fold_ids == fold_id
        if held_out.all():
            return 0.0
        guessed[held_out] = guess(values[~held_out], y[~held_out], values[held_out], has_classes)
    if not has_classes:
        return float(1 - np.mean((guessed - y) ** 2) / y.var()) if np.ptp(y) else 0.0
    counts = np.bincount(y)
    return float(np.mean(np.bincount(y, guessed == y)[counts > 0] / counts[counts > 0]))


def _typical(values: NDArray[Any], y: NDArray[Any], has_classes: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the distinct values in order, and the commonest class or the mean quantity of each."""
    distinct, codes = np.unique(values, return_inverse=True)
    if not has_classes:
        return distinct, np.bincount(codes, y) / np.bincount(codes)
    width = y.max() + 1
    pairs, counts = np.unique(codes * width + y, return_counts=True)
    order = np.argsort(counts / np.bincount(y)[pairs % width], kind="stable")
    ranked = pairs[order][::-1]
    return distinct, ranked[np.unique(ranked // width, return_index=True)[1]] % width


def _by_nearest(train: NDArray[Any], y: NDArray[Any], new: NDArray[Any], has_classes: bool) -> NDArray[Any]:
    distinct, typical = _typical(train, y, has_classes)
    return typical[np.searchsorted((distinct[1:] + distinct[:-1]) / 2, new)]


def _by_label(train: NDArray[Any], y: NDArray[Any], new: NDArray[Any], has_classes: bool) -> NDArray[Any]:
    distinct, typical = _typical(train, y, has_classes)
    index = np.searchsorted(distinct, new).clip(max=len(distinct) - 1)
    return np.where(distinct[index] == new, typical[index], -1 if has_classes else y.mean())


def _by_words(train: Any, y: NDArray[Any], new: Any, has_classes: bool) -> NDArray[Any]:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor  # Few tables need it.

    if has_classes:
        tree = DecisionTreeClassifier(max_leaf_nodes=4 * len(set(y)), class_weight="balanced", random_state=0)
    else:
        tree = DecisionTreeRegressor(max_leaf_nodes=16, random_state=0)
    return tree.fit(train, y).predict(new)
