"""Reads a table's target, and decides whether it is a quantity or has classes."""

from collections import Counter
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.utils.errors import InputError, check_choice, quoted
from unified_trainer_lightning.experiments import log
from unified_trainer_lightning.experiments.cells import MARKERS, Column, to_label
from unified_trainer_lightning.experiments.columns import Columns, is_among_codes
from unified_trainer_lightning.experiments.enums import TaskTypes
from unified_trainer_lightning.experiments.sections import DataConfig

_MAX_CLASSES = 1000
_MAX_INTEGER_CLASSES = 20
"""A target of integers with more distinct values is taken for a quantity."""
_WRITTEN_BY_PROGRAMS = ("#N/A", "<NA>", "NaN")
_UNTYPED_FORMATS = ("csv", "tsv", "xlsx")
"""The formats that have no null, so that a missing value is spelt as text."""
_MIN_CLASS_ROWS = 3
"""A class needs a row for each of training, validation and test."""


class Target(NamedTuple):
    y: NDArray[Any]
    """Each row's index in `classes`, or its quantity."""
    classes: list[str]
    present: NDArray[np.bool_]
    """A mask of the rows that have a target."""


def read_target(columns: Columns, config: DataConfig) -> Target:
    name, task = config.target, config.task
    if name in (*config.groups, *(config.features or ()), config.id, config.within, *config.fold_columns()):
        raise config.refuse("target", f"is `{name}`, which has another role too. Give it only one.")
    values, is_quantity = _parse_target(columns, config)
    present = ~np.isnan(values) if values.dtype.kind == "f" else values != ""
    if missing := columns.table.count - int(present.sum()):
        first = columns.table.locate(int(present.argmin()))
        problem = f"The target `{name}` is missing in {missing} rows"
        log.warning("%s, which are left out. The first is %s.", problem, first)
    distinct = np.sort(pd.unique(values[present]))
    if len(distinct) < 2:
        problem = f"is `{name}`, which has {len(distinct)} distinct values. Name another."
        raise config.refuse("target", problem)
    if is_quantity:
        config.refuse_unused(["positive"], "two classes")
        _refuse_a_total(columns, name, values)
        return Target(values, [], present)
    contradicts_task = task and (task == TaskTypes.BINARY) != (len(distinct) == 2)
    if contradicts_task or len(distinct) > min(_MAX_CLASSES, present.sum() / 2):
        problem = f"is `{name}`, which has {len(distinct):,} classes in {present.sum():,} rows."
        fix = f"That is no {task or 'classification'}: check the column, and `data.task`."
        raise config.refuse("target", f"{problem} {fix}")
    classes = [to_label(value) for value in distinct.tolist()]
    if len(classes) > 2:
        config.refuse_unused(["positive"], "two classes")
    elif config.positive is not None:
        check_choice("`data.positive`", to_label(config.positive), classes)
        if classes[0] == to_label(config.positive):
            classes, distinct = classes[::-1], distinct[::-1]
    warn_of_spellings("classes", classes)
    return Target(pd.Index(distinct).get_indexer(values).astype(np.int64), classes, present)


def warn_of_spellings(what: str, labels: list[str]) -> None:
    counts = Counter(label.casefold() for label in labels)
    if alike := [label for label in labels if counts[label.casefold()] > 1]:
        log.warning("Some %s differ only in letter case, and count apart: %s.", what, quoted(alike))


def _refuse_a_total(columns: Columns, name: str, values: NDArray[Any]) -> None:
    """Refuse a spreadsheet's last row of sums, which would outweigh all others."""
    others, last = values[:-1], values[-1]
    if abs(last) > 2 * np.nanmax(abs(others)) and np.isclose(last, np.nansum(others), rtol=1e-4, atol=0):
        last_row = columns.table.locate(columns.table.count - 1)
        raise InputError(f"{last_row}: `{name}` is the sum of all rows above. Remove this row.")


def _parse_target(columns: Columns, config: DataConfig) -> tuple[NDArray[Any], bool]:
    """Return each row's number or label, and whether those are a quantity."""
    name, column = config.target, columns.all[config.target]
    if config.task == TaskTypes.REGRESSION:
        return columns.values(name, "number"), True
    if (config.types.get(name) or columns.infer_kind(name)) != "number":
        markers = [label for label in column.labels if label in MARKERS]
        gaps = [marker for marker in markers if _is_missing(columns, column, marker)]
        return column.texts([*gaps, *column.missing]), False
    numbers = columns.values(name, "number")
    distinct = pd.unique(numbers[~np.isnan(numbers)])
    is_varied = len(distinct) > _MAX_INTEGER_CLASSES or (len(distinct) > 2 and (distinct % 1).any())
    if is_varied and config.task is None and name not in columns.table.categorical:
        return numbers, True
    blanks = list(compress(column.labels, ~column.has_value))  # Of grades such as none, 1 and 2
    is_text = columns.table.format not in _UNTYPED_FORMATS and not column.is_typed[column.has_value].any()
    doubtful = {label for label in blanks if label in columns.not_missing or label.casefold() == "none"}
    if is_text:
        doubtful |= set(blanks) - {"", "nan", *_WRITTEN_BY_PROGRAMS}
    gaps = [label for label in blanks if label not in doubtful or _is_missing(columns, column, label)]
    return (numbers if gaps == blanks else column.texts(gaps)), False


def _is_missing(columns: Columns, column: Column, marker: str) -> bool:
    """Return whether a label such as `NA` is a missing value and no class, or ask the user."""
    if marker in (*columns.missing, *columns.not_missing):
        return marker in columns.missing
    if columns.table.format not in _UNTYPED_FORMATS:
        return False
    if marker in _WRITTEN_BY_PROGRAMS or column.counts[column.labels.index(marker)] < _MIN_CLASS_ROWS:
        return True
    others = [name for name, other in columns.all.items() if other is not column and marker in other.labels]
    if is_among_codes(column, marker):
        if columns.table.format == "xlsx":  # Its gaps are empty cells.
            return False
    elif any(columns.infer_kind(name) in ("number", "date") for name in others):
        return True
    raise InputError(
        f"{columns.locate(column, marker)}, which can be a class or a missing value. For a class, set "
        f'`data.not_missing: ["{marker}"]`. To leave those rows out, set `data.missing: ["{marker}"]`.'
    )
