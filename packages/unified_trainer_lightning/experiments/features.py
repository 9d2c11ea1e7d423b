"""Turns a table's columns into a matrix of features, with transformers fitted on the training rows.

Numbers are scaled so that neither a column's unit nor a lack of variation in it can upset a model.
"""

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
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from unified_trainer.utils.files import atomic_file, atomic_folder
from unified_trainer_lightning.experiments import Floats, Indices
from unified_trainer_lightning.experiments.dataset import TabularData
from unified_trainer_lightning.experiments.enums import NormalizationModes, Scaler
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

_SCALERS = {
    Scaler.MIN_MAX_SCALER: MinMaxScaler,
    Scaler.ROBUST_SCALER: RobustScaler,
    Scaler.STANDARD_SCALER: StandardScaler,
}
_ROUNDING = 1e-12
"""A difference below this fraction of a value is a rounding error."""
_JUMP = 30
"""Values are outliers if they lie this many times as far from the median as all others."""
_REACH = 3
"""How far a new value may lie from the mean, in units of the root of the training rows' squared deviations.

No training row lies beyond 1. At 3, a weight that least squares has fitted to noise moves a prediction by
about three times the target's spread.
"""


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
    fitted |= _fit_scaling(filled, Scaler(model.normalization_type), NormalizationModes(fitted["mode"]))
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
    numbers = _apply_scaling(np.where(gaps, fitted["medians"], numbers), fitted)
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


def _fit_scaling(numbers: Floats, kind: Scaler, mode: NormalizationModes) -> dict[str, Any]:
    """Fit on training rows without gaps. The result has the `scaler`, and each column's `bounds`."""
    scaler = _SCALERS[kind]()
    medians = np.median(numbers, 0)
    is_constant = np.ptp(numbers, 0) <= _ROUNDING * abs(medians)
    numbers = np.where(is_constant, medians, numbers)
    is_robust = kind == Scaler.ROBUST_SCALER and mode == NormalizationModes.ALL
    is_outlier = _find_outliers(numbers, medians) if is_robust else np.zeros(numbers.shape, bool)
    is_few = is_outlier.sum(0) <= max(2, 0.02 * len(numbers))
    usual = ~(is_outlier & is_few)
    reach = _REACH * np.sqrt(usual.sum(0)) * numbers.std(0, where=usual)
    bounds = np.where(is_constant, medians, numbers.mean(0, where=usual) + np.stack([-reach, reach]))
    fitted = {"scaler": scaler, "bounds": bounds}
    if numbers.size and mode == NormalizationModes.ALL:
        numbers = numbers.clip(*bounds)
        # scikit-learn takes a spread below 2e-15 for none. A power of two changes no digit of its results.
        sizes = np.where(is_constant, medians, np.ptp(numbers, 0))
        fitted["units"] = units = np.ldexp(1.0, np.frexp(sizes)[1])
        _fit_scaler(scaler, numbers / units, is_outlier.any(0) & ~is_few)
    return fitted


def _apply_scaling(numbers: Floats, fitted: Mapping[str, Any]) -> Floats:
    """Apply what was fitted. Features of version 1 have no bounds and no units."""
    if not numbers.size:
        return numbers
    if "bounds" in fitted:
        numbers = numbers.clip(*fitted["bounds"])
    if fitted["mode"] == NormalizationModes.ALL:
        return fitted["scaler"].transform(numbers / fitted.get("units", 1))
    if fitted["mode"] == NormalizationModes.TRIAL:
        scaler = type(fitted["scaler"])()
        if "bounds" not in fitted:
            return scaler.fit_transform(numbers.T).T
        _fit_scaler(scaler, numbers.T, _iqr(numbers.T) <= 1e-6 * np.ptp(numbers, 1))
        return scaler.transform(numbers.T).T
    return numbers


def _fit_scaler(scaler: Any, numbers: Floats, is_sparse: Any) -> None:
    """Fit a scaler. The robust one gets a column's range where its quartiles say nothing of its spread."""
    scaler.fit(numbers)
    if isinstance(scaler, RobustScaler):
        ranges = np.ptp(numbers, 0)
        is_sparse = (is_sparse | (_iqr(numbers) <= _ROUNDING * abs(scaler.center_))) & (ranges > 0)
        scaler.scale_[is_sparse] = ranges[is_sparse]


def _iqr(numbers: Floats) -> Floats:
    """Return each column's interquartile range."""
    low, high = np.percentile(numbers, (25, 75), 0)
    return high - low


def _find_outliers(numbers: Floats, medians: Floats) -> Any:
    """Mark the values beyond a wide gap, such as a typing error. A long tail has none, and stays as it is."""
    is_outlier = np.zeros(numbers.shape, bool)
    spreads = _iqr(numbers)
    may_have_outliers = (spreads > _ROUNDING * abs(medians)) & (np.ptp(numbers, 0) > _JUMP * spreads)
    for column in np.flatnonzero(may_have_outliers):
        distances = abs(numbers[:, column] - medians[column])
        levels = np.concatenate([spreads[[column]], np.sort(distances[distances > spreads[column]])])
        jumps = levels[1:] > _JUMP * levels[:-1]
        if jumps.any():
            is_outlier[:, column] = distances > levels[jumps.argmax()]
    return is_outlier
