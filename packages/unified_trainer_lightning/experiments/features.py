"""Turns a table's columns into a matrix of features, with transformers fitted on the training rows."""

import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

from unified_trainer.utils.files import atomic_file, atomic_folder
from unified_trainer_lightning.experiments import Floats, Indices
from unified_trainer_lightning.experiments.dataset import TabularData
from unified_trainer_lightning.experiments.enums import NormalizationModes, Scaler
from unified_trainer_lightning.experiments.scaling import (
    apply_scaling,
    fit_scaling,
)
from unified_trainer_lightning.experiments.sections import BaseModelConfig
from unified_trainer_lightning.experiments.stored import FEATURES, digest, load_fitted, save_fitted

VERSION = 2
"""Raised whenever the same rows give other features, so that no earlier cache or trial passes as current."""

Matrix = NDArray[np.float32]
Fitted = dict[str, Any]
"""Plain values and scikit-learn's transformers, so that skops stores it without any class of ours."""

_PERIODS = (365.2425, 7, 1)
"""The days in a year, a week and a day."""
_MILLISECONDS_A_DAY = 86_400_000
_MAX_CATEGORIES = 100
_WORD = r"\w+|^$"
_MAX_WORDS = 10_000
_MAX_TOPICS = 100
_ROWS_AT_A_TIME = 50_000
_MATRIX = "matrix.npy"
CACHE = ".cache"
"""The folder in which the trials of a fold keep their matrices."""


def fit_features(table: pd.DataFrame, kinds: Mapping[str, str], model: BaseModelConfig) -> Fitted:
    fitted: Fitted = {
        "kinds": dict(kinds),
        "mode": str(model.normalization_mode),
        "categories": {},
        "texts": {},
        "waves": {name: _choose_waves(table[name]) for name, kind in kinds.items() if kind == "date"},
    }
    numbers = _numbers(table, fitted)
    with warnings.catch_warnings(action="ignore"):  # A column may be empty in these rows.
        fitted["medians"] = np.nan_to_num(np.nanmedian(numbers, 0))
    fitted["has_gaps"] = np.isnan(numbers).any(0)
    filled = np.where(np.isnan(numbers), fitted["medians"], numbers)
    fitted |= fit_scaling(filled, Scaler(model.normalization_type), NormalizationModes(fitted["mode"]))
    for name, kind in kinds.items():
        if kind == "category":
            counts = table[name].value_counts().sort_index().sort_values(ascending=False, kind="stable")
            fitted["categories"][name] = sorted(counts.index[:_MAX_CATEGORIES])
        elif kind == "text":
            fitted["texts"][name] = _fit_text(table[name])
    if model.pca_explained_variance_ratio_threshold < 1:
        pca = PCA(model.pca_explained_variance_ratio_threshold, svd_solver="covariance_eigh")
        fitted["pca"] = pca.fit(transform_features(table, fitted).astype(float))
    return fitted


def transform_features(table: pd.DataFrame, fitted: Fitted) -> Matrix:
    chunks = (table.iloc[start : start + _ROWS_AT_A_TIME] for start in range(0, len(table), _ROWS_AT_A_TIME))
    return np.concatenate([_transform_chunk(chunk, fitted) for chunk in chunks])


def beyond_bounds(table: pd.DataFrame, fitted: Fitted) -> dict[str, NDArray[np.bool_]]:
    """Return, for each number or date, the rows that lie so far out that the models see a nearer value."""
    if "bounds" not in fitted:
        return {}
    is_beyond = {}
    column = 0
    for name, kind in fitted["kinds"].items():
        if kind in ("number", "date"):
            low, high = fitted["bounds"][:, column]
            values = table[name].to_numpy(float)
            is_beyond[name] = ((values < low) | (values > high)) & (low < high)
            column += 1 + len(fitted["waves"].get(name, ()))
    return is_beyond


def _transform_chunk(table: pd.DataFrame, fitted: Fitted) -> Matrix:
    numbers = _numbers(table, fitted)
    gaps = np.isnan(numbers)
    numbers = apply_scaling(np.where(gaps, fitted["medians"], numbers), fitted)
    blocks = [numbers, gaps[:, fitted["has_gaps"]]]
    for name, known in fitted["categories"].items():  # A rare or new one is all zeros.
        blocks.append(pd.Index(known).get_indexer(table[name])[:, None] == np.arange(len(known)))
    for name, (words, topics) in fitted["texts"].items():
        weights = words.transform(table[name])
        blocks.append(topics.transform(weights) if topics else weights.toarray())
    matrix = np.concatenate(blocks, 1, dtype=np.float32)
    return fitted["pca"].transform(matrix).astype(np.float32) if "pca" in fitted else matrix


def _numbers(table: pd.DataFrame, fitted: Fitted) -> Floats:
    """Return the numbers and dates. A date is its day, and its phase in each period."""
    columns = []
    for name, kind in fitted["kinds"].items():
        if kind not in ("number", "date"):
            continue
        values = table[name].to_numpy(float)
        columns.append(values)
        if kind == "date" and "waves" not in fitted:  # Version 1
            angles = [2 * np.pi * (values % period) / period for period in _PERIODS]
            columns += [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        elif kind == "date":
            columns += list(_waves(values)[fitted["waves"][name]])
    return np.array(columns).reshape(len(columns), len(table)).T


def _waves(days: Floats) -> Floats:
    """Return each period's sine and cosine, as [6, rows]. Rounding makes equal what is so in theory."""
    lengths = np.rint(np.array(_PERIODS)[:, None] * _MILLISECONDS_A_DAY)
    angles = 2 * np.pi * (np.rint(days * _MILLISECONDS_A_DAY) % lengths) / lengths
    return np.array([wave(angle) for angle in angles for wave in (np.sin, np.cos)]).round(12)


def _choose_waves(column: pd.Series) -> list[int]:
    """Return the waves that vary in these rows, other than with the day or with each other.

    A weight that tells nearly equal features apart explodes on a date that is unlike the others. So each
    wave must keep squared deviations of 1/4 after a regression on the rest, and the day a tenth of its own.
    """
    days = column.dropna().to_numpy(float)
    if len(days) < 2 or not np.ptp(days):
        return []
    scatter = np.cov([(days - days.mean()) / days.std(), *_waves(days)], bias=True) * len(days)
    least = np.array([len(days) / 10, *[0.25] * 2 * len(_PERIODS)])
    kept = [0]
    for wave in range(1, len(least)):
        candidate = [*kept, wave]
        regularised = scatter[np.ix_(candidate, candidate)] + 1e-6 * np.eye(len(candidate))
        residuals = 1 / np.linalg.inv(regularised).diagonal()
        if (residuals >= least[candidate]).all():
            kept = candidate
    return [wave - 1 for wave in kept[1:]]


def _fit_text(texts: pd.Series) -> list[Any]:
    """Fit the TF-IDF of the words, and their main directions if there are many."""
    words = TfidfVectorizer(max_features=_MAX_WORDS, sublinear_tf=True, token_pattern=_WORD, dtype=np.float32)
    weights = words.fit_transform([*texts, ""])
    # skops is slow with NumPy's integers.
    words.vocabulary_ = {word: int(index) for word, index in words.vocabulary_.items()}
    if weights.shape[1] <= _MAX_TOPICS:
        return [words, None]
    topics = TruncatedSVD(min(_MAX_TOPICS, len(texts)), random_state=0).fit(weights)
    is_noise = topics.singular_values_ < 1e-4 * topics.singular_values_[0]  # Of few distinct texts
    topics.components_[is_noise] = 0
    return [words, topics]


def cached_features(
    fold_folder: Path, dataset: TabularData, rows: Indices, model: BaseModelConfig, trial: Path
) -> Matrix:
    """Return the matrix of all rows, fitted on `rows`, and copy what was fitted to the folder `trial`."""
    ratio = model.pca_explained_variance_ratio_threshold
    settings = VERSION, dataset.kinds, model.normalization_type, model.normalization_mode, ratio
    entry = fold_folder / CACHE / digest(dataset.key, rows.astype("<i8"), settings)
    try:
        matrix = np.load(entry / _MATRIX)
        (entry / FEATURES).stat()
    except (OSError, ValueError, EOFError):
        fitted = fit_features(dataset.table.iloc[rows], dataset.kinds, model)
        matrix = transform_features(dataset.table, fitted)
        with atomic_folder(entry, replace=True) as scratch:
            np.save(scratch / _MATRIX, matrix)
            save_fitted(scratch / FEATURES, fitted)
    with atomic_file(trial / FEATURES) as copy:
        shutil.copyfile(entry / FEATURES, copy)
    return matrix


def load_features(trial: Path) -> Fitted:
    return load_fitted(trial / FEATURES, trust_code=False)
