"""From a table's columns to a matrix. All that is fitted is fitted on the rows that `fit` gets."""

import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import preprocessing
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

from unified_trainer.disk import whole_file, whole_folder
from unified_trainer_lightning.experiments.enums import NormalizationModes, Scaler
from unified_trainer_lightning.experiments.model_config import ModelConfig
from unified_trainer_lightning.experiments.stored import FEATURES, digest, load_fitted, save_fitted
from unified_trainer_lightning.experiments.study import Rows, Study

VERSION = 2
"""Raised whenever the same rows give other features, so that no earlier cache or trial passes as current."""

Matrix = NDArray[np.float32]
Fitted = dict[str, Any]
"""Plain values and scikit-learn's transformers, so that skops stores it without any class of ours."""

_SCALERS = {
    Scaler.MIN_MAX_SCALER: preprocessing.MinMaxScaler,
    Scaler.ROBUST_SCALER: preprocessing.RobustScaler,
    Scaler.STANDARD_SCALER: preprocessing.StandardScaler,
}
_CATEGORIES, _WORDS, _TOPICS, _ROWS_AT_A_TIME = 100, 10_000, 100, 50_000
_MATRIX = "matrix.npy"


def fit_features(table: pd.DataFrame, kinds: Mapping[str, str], model: ModelConfig) -> Fitted:
    fitted: Fitted = {
        "kinds": dict(kinds),
        "mode": str(model.normalization_mode),
        "categories": {},
        "texts": {},
    }
    numbers = _numbers(table, kinds)
    with warnings.catch_warnings(action="ignore"):  # A column may be empty in these rows.
        fitted["medians"] = np.nan_to_num(np.nanmedian(numbers, 0))
    fitted["has_gaps"] = np.isnan(numbers).any(0)
    fitted["scaler"] = _SCALERS[Scaler(model.normalization_type)]()
    if numbers.size and fitted["mode"] == NormalizationModes.ALL:
        _fit_scaler(fitted["scaler"], np.where(np.isnan(numbers), fitted["medians"], numbers))
    for name, kind in kinds.items():
        if kind == "category":
            counts = table[name].value_counts().sort_index().sort_values(ascending=False, kind="stable")
            fitted["categories"][name] = sorted(counts.index[:_CATEGORIES])
        elif kind == "text":
            fitted["texts"][name] = _fit_text(table[name])
    if (share := model.pca_explained_variance_ratio_threshold) < 1:
        fitted["pca"] = PCA(share, svd_solver="covariance_eigh").fit(features_of(table, fitted).astype(float))
    return fitted


def features_of(table: pd.DataFrame, fitted: Fitted) -> Matrix:
    parts = (table.iloc[start : start + _ROWS_AT_A_TIME] for start in range(0, len(table), _ROWS_AT_A_TIME))
    return np.concatenate([_transformed(part, fitted) for part in parts])


def _transformed(table: pd.DataFrame, fitted: Fitted) -> Matrix:
    numbers = _numbers(table, fitted["kinds"])
    gaps = np.isnan(numbers)
    numbers = np.where(gaps, fitted["medians"], numbers)
    if numbers.size and fitted["mode"] == NormalizationModes.ALL:
        numbers = fitted["scaler"].transform(numbers)
    elif numbers.size and fitted["mode"] == NormalizationModes.TRIAL:
        numbers = type(fitted["scaler"])().fit_transform(numbers.T).T
    blocks = [numbers, gaps[:, fitted["has_gaps"]]]
    for name, known in fitted["categories"].items():  # A rare or new one is all zeros.
        blocks.append(pd.Index(known).get_indexer(table[name])[:, None] == np.arange(len(known)))
    for name, (words, topics) in fitted["texts"].items():
        weights = words.transform(table[name])
        blocks.append(topics.transform(weights) if topics else weights.toarray())
    matrix = np.concatenate(blocks, 1, dtype=np.float32)
    return fitted["pca"].transform(matrix).astype(np.float32) if "pca" in fitted else matrix


def _numbers(table: pd.DataFrame, kinds: Mapping[str, str]) -> NDArray[np.float64]:
    """A date is its day, and its place in the year, the week and the day, each on a circle."""
    columns = []
    for name, kind in kinds.items():
        if kind in ("number", "date"):
            columns.append(values := table[name].to_numpy(float))
        for period in (365.2425, 7, 1) if kind == "date" else ():
            columns += [wave(2 * np.pi * (values % period) / period) for wave in (np.sin, np.cos)]
    return np.array(columns).reshape(len(columns), len(table)).T


def _fit_scaler(scaler: Any, numbers: NDArray[np.float64]) -> None:
    """`RobustScaler` leaves a column with equal quartiles in its own unit, where it can drown all others."""
    scaler.fit(numbers)
    if isinstance(scaler, preprocessing.RobustScaler):
        low, high = np.percentile(numbers, scaler.quantile_range, 0)
        ranges = np.ptp(numbers, 0)
        is_sparse = (low == high) & (ranges > 1e-9 * np.maximum(1, abs(low)))  # Less is a rounding error.
        scaler.scale_[is_sparse] = ranges[is_sparse]


def _fit_text(texts: pd.Series) -> list[Any]:
    """TF-IDF of the words, and their main directions if there are many."""
    words = TfidfVectorizer(max_features=_WORDS, sublinear_tf=True, token_pattern=r"\w+|^$", dtype=np.float32)
    weights = words.fit_transform([*texts, ""])
    words.vocabulary_ = {word: int(place) for word, place in words.vocabulary_.items()}  # Or skops is slow.
    if weights.shape[1] <= _TOPICS:
        return [words, None]
    return [words, TruncatedSVD(min(_TOPICS, len(texts)), random_state=0).fit(weights)]


class FeatureCache:
    """The matrix of all rows, by the table's content, the rows that it is fitted on, and the settings."""

    def __init__(self, folder: Path, study: Study, *, overwrite: bool) -> None:
        self._folder, self._study = folder, study
        if overwrite:
            shutil.rmtree(folder, ignore_errors=True)

    def get(self, rows: Rows, model: ModelConfig, trial: Path) -> Matrix:
        """Fitted on `rows`. What was fitted is copied to the folder `trial`."""
        study, share = self._study, model.pca_explained_variance_ratio_threshold
        settings = VERSION, study.kinds, model.normalization_type, model.normalization_mode, share
        entry = self._folder / digest(study.key, rows.astype("<i8"), settings)
        try:
            matrix = np.load(entry / _MATRIX)
            (entry / FEATURES).stat()
        except (OSError, ValueError, EOFError):
            fitted = fit_features(study.table.iloc[rows], study.kinds, model)
            with whole_folder(entry, replace=True) as scratch:
                np.save(scratch / _MATRIX, matrix := features_of(study.table, fitted))
                save_fitted(scratch / FEATURES, fitted)
        with whole_file(trial / FEATURES) as copy:
            shutil.copyfile(entry / FEATURES, copy)
        return matrix


def saved_features(trial: Path) -> Fitted:
    return load_fitted(trial / FEATURES, trust_code=False)
