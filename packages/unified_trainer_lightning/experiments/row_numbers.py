"""Tells row numbers and ids from measurements. In a sorted table, they would give the target away."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer_lightning.experiments import Floats

_NAME_OF_AN_ID = re.compile(
    r"(?i:(^|[\W_])(id|uuid)$|^id[\W_]|^(idx|row|line|no|nr)\.?$"
    r"|^(row|line|record|obs|case|sample|serial)?[\W_]?(num|number|names?|#)?_?$)|[a-z]I[Dd]$"
)
_NAME_OF_A_COUNT = re.compile(r"(?i).*[\W_](idx|index|row|line|no|nr)\.?")
"""A name that may be a measurement's too, as `price_index` is."""
_NAME_OF_AN_INDEX = re.compile(r"(?i)(unnamed: |column |level_|\.\.\.)[\d.]+|__index_level_\d+__|index")
"""What pandas, R and our own reader call the index that was saved with a table."""
_DEVIATIONS = 4.5
"""How far below chance the number of ties must lie, in standard deviations."""


def are_row_numbers(name: str, values: Floats, y: NDArray[Any], *, has_classes: bool) -> bool:
    """Return whether a column numbers the rows, whichever of them were kept and however they are ordered.

    Integer measurements that often lie 1 apart are also often equal: there is about one tie for two such
    steps, or more. Row numbers have the steps without the ties. After a filter that kept few rows they have
    neither, and then show by running from about 0 through a target that is sorted.
    """
    present = ~np.isnan(values)
    values, y = values[present], y[present]
    if len(values) < 10 or (values % 1).any():
        return False
    order = np.argsort(values, kind="stable")
    steps = np.diff(values[order])
    distinct = np.count_nonzero(steps) + 1
    if distinct > 20 and _NAME_OF_AN_INDEX.fullmatch(name):  # Tables that were joined repeat theirs.
        return True
    is_in_order = (np.diff(values) >= 0).all() or (np.diff(values) <= 0).all()
    is_a_count = is_in_order and _NAME_OF_A_COUNT.fullmatch(name)
    is_named_as_id = is_a_count or _NAME_OF_AN_ID.search(name) or _NAME_OF_AN_INDEX.fullmatch(name)
    # An id repeats where a subject has a few rows.
    if is_named_as_id and distinct >= min(0.95 * len(values), max(21, len(values) / 5)):
        return True
    if _is_counting(steps):
        return True
    if has_classes and distinct > 20:  # Each class may have been numbered in a file of its own.
        by_class = order[np.argsort(y[order], kind="stable")]
        if _is_counting(np.diff(values[by_class])[np.diff(y[by_class]) == 0]):
            return True
    starts_at_zero = 0 <= values.min() <= 10 * steps.mean() <= 10_000
    is_likely = distinct == len(values) and (starts_at_zero or (steps == 1).sum() >= 8)
    if is_likely and is_in_order and has_classes and _is_in_blocks(y):
        return True
    return bool(is_likely) and _is_sorted(y[order], has_classes=has_classes)


def _is_counting(steps: Floats) -> bool:
    """Return whether the differences between sorted values are those of a counter."""
    ones, ties = int((steps == 1).sum()), int((steps == 0).sum())
    enough = min(30, max(12, len(steps) / 4), 0.95 * len(steps))
    # A join repeats some rows, but by chance a third of the short steps would be ties.
    is_beyond_chance = ones - 2 * ties > _DEVIATIONS * math.sqrt(2 * (ones + ties))
    return ones >= max(enough, 8) and (ties <= ones / 20 or is_beyond_chance)


def _is_in_blocks(y: NDArray[Any]) -> bool:
    """Return whether the class changes from row to row at most a tenth as often as in a shuffled table."""
    by_chance = len(y) * (1 - np.square(np.bincount(y) / len(y)).sum())
    return bool(np.count_nonzero(np.diff(y)) <= by_chance / 10)


def _is_sorted(y: NDArray[Any], *, has_classes: bool) -> bool:
    changes = np.diff(y)
    if has_classes:
        return bool(np.count_nonzero(changes) < len(np.unique(y)))
    return bool((changes >= 0).all() or (changes <= 0).all())
