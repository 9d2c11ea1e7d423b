"""Reads the target column, as classes or as a quantity."""

import logging
from collections import Counter
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.utils.errors import InputError, check_choice, listed
from unified_trainer_lightning.experiments.cells import MARKERS, Column, label_of
from unified_trainer_lightning.experiments.columns import Columns, is_among_codes
from unified_trainer_lightning.experiments.data_config import DataConfig
from unified_trainer_lightning.experiments.enums import TaskTypes

log = logging.getLogger("unified_trainer.experiments")

_MOST_CLASSES = 1000
_MOST_WHOLE_NUMBERS = 20
"""A target of whole numbers with more distinct values is taken for a quantity."""
_WRITTEN_BY_PROGRAMS = ("#N/A", "<NA>", "NaN")
_WITHOUT_A_NULL = ("csv", "tsv", "xlsx")
_FEWEST_ROWS = 3
"""A class needs a row for each of training, validation and test."""


class Target(NamedTuple):
    y: NDArray[Any]
    """For each row, the class's place in `classes`, or the quantity."""
    classes: list[str]
    present: NDArray[np.bool_]
    """Whether each row has a target."""


def read_target(columns: Columns, config: DataConfig) -> Target:
    name, task = config.target, config.task
    others = config.id, config.within, config.fold_column, config.split_column, config.time_column
    if name in (*config.groups, *(config.features or ()), *others):
        raise config.refuse("target", f"is `{name}`, which has another role too. Give it only one.")
    values, is_quantity = _values(columns, config)
    present = ~np.isnan(values) if values.dtype.kind == "f" else values != ""
    if missing := columns.count - int(present.sum()):
        first = columns.place(int(present.argmin()))
        problem = f"The target `{name}` is missing in {missing} rows"
        log.warning("%s, which are left out. The first is %s.", problem, first)
    distinct = np.sort(pd.unique(values[present]))
    if len(distinct) < 2:
        raise config.refuse(
            "target", f"is `{name}`, which has {len(distinct)} distinct values. Name another."
        )
    if is_quantity:
        config.refuse_unused(["positive"], "two classes")
        _refuse_a_total(columns, name, values)
        return Target(values, [], present)
    if len(distinct) > min(_MOST_CLASSES, present.sum() / 2) or (
        task and (task == TaskTypes.BINARY) != (len(distinct) == 2)
    ):
        raise config.refuse(
            "target",
            f"is `{name}`, which has {len(distinct):,} classes in {present.sum():,} rows. That is no "
            f"{task or 'classification'}: check the column, and `data.task`.",
        )
    classes = [label_of(value) for value in distinct.tolist()]
    if len(classes) > 2:
        config.refuse_unused(["positive"], "two classes")
    elif config.positive is not None:
        check_choice("`data.positive`", label_of(config.positive), classes)
        if classes[0] == label_of(config.positive):
            classes, distinct = classes[::-1], distinct[::-1]
    warn_of_spellings("classes", classes)
    return Target(pd.Index(distinct).get_indexer(values).astype(np.int64), classes, present)


def warn_of_spellings(what: str, labels: list[str]) -> None:
    counts = Counter(label.casefold() for label in labels)
    if alike := [label for label in labels if counts[label.casefold()] > 1]:
        log.warning("Some %s differ only in letter case, and count apart: %s.", what, listed(alike))


def _refuse_a_total(columns: Columns, name: str, values: NDArray[Any]) -> None:
    """Refuse a spreadsheet's last row of sums, which would outweigh all others."""
    others, last = values[:-1], values[-1]
    if abs(last) > 2 * np.nanmax(abs(others)) and np.isclose(last, np.nansum(others), rtol=1e-4, atol=0):
        raise InputError(
            f"{columns.place(columns.count - 1)}: `{name}` is the sum of all rows above. Remove this row."
        )


def _values(columns: Columns, config: DataConfig) -> tuple[NDArray[Any], bool]:
    """Return each row's number or label, and whether those are a quantity."""
    name, column = config.target, columns.all[config.target]
    if config.task == TaskTypes.REGRESSION:
        return columns.values(name, "number"), True
    if (config.types.get(name) or columns.kind_of(name)) != "number":
        markers = [label for label in column.labels if label in MARKERS]
        gaps = [marker for marker in markers if _is_gap(columns, column, marker)]
        return column.texts([*gaps, *column.missing]), False
    numbers = columns.values(name, "number")
    distinct = pd.unique(numbers[~np.isnan(numbers)])
    is_varied = len(distinct) > _MOST_WHOLE_NUMBERS or (len(distinct) > 2 and (distinct % 1).any())
    if is_varied and config.task is None and name not in columns.categorical:
        return numbers, True
    blanks = list(compress(column.labels, ~column.has_value))  # Of grades such as none, 1 and 2
    is_text = columns.format not in _WITHOUT_A_NULL and not column.is_typed[column.has_value].any()
    doubtful = [
        label
        for label in blanks
        if label in columns.not_missing
        or label.casefold() == "none"
        or (is_text and label not in ("", "nan", *_WRITTEN_BY_PROGRAMS))
    ]
    gaps = [label for label in blanks if label not in doubtful or _is_gap(columns, column, label)]
    return (numbers if gaps == blanks else column.texts(gaps)), False


def _is_gap(columns: Columns, column: Column, marker: str) -> bool:
    """Return whether a label such as `NA` stands for a gap and is no class, or ask the user."""
    if marker in (*columns.missing, *columns.not_missing):
        return marker in columns.missing
    if columns.format not in _WITHOUT_A_NULL:
        return False
    if marker in _WRITTEN_BY_PROGRAMS or column.counts[column.labels.index(marker)] < _FEWEST_ROWS:
        return True
    if is_among_codes(column, marker):
        if columns.format == "xlsx":  # Its gaps are empty cells.
            return False
    elif any(
        other is not column and marker in other.labels and columns.kind_of(other.name) in ("number", "date")
        for other in columns.all.values()
    ):
        return True
    raise InputError(
        f"{columns.first_place(column, marker)}, which can be a class or a missing value. For a class, set "
        f'`data.not_missing: ["{marker}"]`. To leave those rows out, set `data.missing: ["{marker}"]`.'
    )
