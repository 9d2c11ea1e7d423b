"""Keeps a linear model from extrapolating along features that are nearly collinear."""

import numpy as np

from unified_trainer_lightning.experiments import Floats

Relations = dict[str, Floats]
"""The features' `mean` and `scale`, the nearly constant `directions` among them, and the `reach` of each."""
_NEARLY_CONSTANT = 0.1
"""A combination's deviation, where each feature's is 1."""
_CONSTANT = 1e-10
"""Least squares gives such a combination no weight, as with the sum of a category's columns."""
_REACH = 3
"""How many times as far as any training row a row may depart from a relation."""


def find_relations(x: Floats) -> Relations:
    """Find the combinations of features that hardly vary in the training rows.

    Of a weight in kg and in lb, the difference is nearly constant, and least squares gives it a huge
    coefficient that fits its rounding errors. A row with a gap in one of the two, or a typing error, would be
    off by thousands.
    """
    mean, scale = x.mean(0), np.where(np.ptp(x, 0) > 0, x.std(0), 1)
    scaled = (x - mean) / scale
    _, sizes, directions = np.linalg.svd(np.linalg.qr(scaled, mode="r"), full_matrices=False)
    deviations = sizes / np.sqrt(len(x))
    directions = directions[(deviations > _CONSTANT) & (deviations < _NEARLY_CONSTANT)]
    reach = _REACH * abs(scaled @ directions.T).max(0)
    return {"mean": mean, "scale": scale, "directions": directions, "reach": reach}


def restore_relations(x: Floats, relations: Relations) -> Floats:
    """Move each row that breaks a relation to the nearest point that keeps it. Other rows stay."""
    scale, directions = relations["scale"], relations["directions"]
    departures = (x - relations["mean"]) / scale @ directions.T
    return x - np.where(abs(departures) > relations["reach"], departures, 0) @ directions * scale
