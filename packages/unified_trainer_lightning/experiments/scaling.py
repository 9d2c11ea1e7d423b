"""Scales numeric features so that no unit, constant column or typing error can upset a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from unified_trainer_lightning.experiments import Floats
from unified_trainer_lightning.experiments.enums import NormalizationModes, Scaler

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


def fit_scaling(numbers: Floats, kind: Scaler, mode: NormalizationModes) -> dict[str, Any]:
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


def apply_scaling(numbers: Floats, fitted: Mapping[str, Any]) -> Floats:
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
