"""Finds features that give the target away."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.feature_extraction.text import CountVectorizer

from unified_trainer_lightning.experiments.study import Rows, Study

_ALMOST_PERFECT = 0.95
"""A balanced accuracy, or an R²."""
_FOLDS = 5
_FEWEST_ROWS = 20
_MOST_ROWS = 3000

Guess = Callable[[Any, NDArray[Any], Any, bool], NDArray[Any]]
"""From a feature's training values, their targets, its held-out values, and whether targets are classes."""


def telltale_features(study: Study) -> list[str]:
    """Return a sentence for each feature that alone predicts the target almost perfectly.

    A feature is scored on held-out rows, or groups, of a sample of the table.
    """
    random = np.random.default_rng(0)
    if len(rows := _sample(study, random)) < _FEWEST_ROWS:
        return []
    table, y, has_classes = study.table.iloc[rows], study.y[rows], bool(study.classes)
    units = [pd.factorize(table[name])[0] for name in study.groups] or [np.arange(len(rows))]
    cuts = [random.permutation(own.max() + 1)[own] % _FOLDS for own in units]
    targets = [y] if has_classes else [y, pd.Series(y).rank().to_numpy()]  # Ranks tame a long tail.
    found = []
    for name, kind in study.kinds.items():
        score, is_ranked = max(
            (min(_score(guess, values, target, parts, has_classes) for parts in cuts), target is not y)
            for guess, values in _views(table[name], kind)
            for target in targets
        )
        if score >= _ALMOST_PERFECT:
            metric = "a balanced accuracy" if has_classes else "an R² of ranks" if is_ranked else "an R²"
            found.append(
                f"The feature `{name}` alone predicts the target almost perfectly, with {metric} of "
                f"{score:.3f} on held-out rows. If it is not known before the target is, leave it out."
            )
    return found


def _sample(study: Study, random: np.random.Generator) -> Rows:
    """Return some rows. Classes get equal room, and one too rare to be learnt gets none."""
    rows = random.permutation(len(study.y))
    if not study.classes:
        return rows[:_MOST_ROWS]
    y, is_common = study.y[rows], np.bincount(study.y) >= _FOLDS
    place = pd.Series(y).groupby(y).cumcount().to_numpy()
    is_taken = is_common[y] & (place < max(_FEWEST_ROWS, _MOST_ROWS // len(study.classes)))
    return rows[is_taken] if is_common.sum() > 1 else rows[:0]


def _views(column: pd.Series, kind: str) -> Iterator[tuple[Guess, Any]]:
    """Yield each way in which a feature may tell the target, with its values for that."""
    if kind in ("number", "date"):  # A gap is a value of its own, far from all others.
        yield _by_nearest, np.nan_to_num(column.to_numpy(float), nan=1e300)
        return
    yield _by_label, pd.factorize(column)[0]
    if kind == "text":
        words = CountVectorizer(binary=True, token_pattern=r"\w+|^$", max_features=2000)
        yield _by_words, words.fit_transform([*column.str[:2000], ""])[:-1]


def _score(guess: Guess, values: Any, y: NDArray[Any], parts: NDArray[Any], has_classes: bool) -> float:
    guessed = np.empty(len(y))
    for part in np.unique(parts):
        if (held_out := parts == part).all():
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
    at = np.searchsorted(distinct, new).clip(max=len(distinct) - 1)
    return np.where(distinct[at] == new, typical[at], -1 if has_classes else y.mean())


def _by_words(train: Any, y: NDArray[Any], new: Any, has_classes: bool) -> NDArray[Any]:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor  # Few tables need it.

    if has_classes:
        tree = DecisionTreeClassifier(max_leaf_nodes=4 * len(set(y)), class_weight="balanced", random_state=0)
    else:
        tree = DecisionTreeRegressor(max_leaf_nodes=16, random_state=0)
    return tree.fit(train, y).predict(new)
