"""The table as an experiment sees it: a target, features of known kinds, and the other columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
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
from unified_trainer_lightning.experiments.reading import read_columns
from unified_trainer_lightning.experiments.row_numbers import are_row_numbers
from unified_trainer_lightning.experiments.sections import DataConfig, Kind
from unified_trainer_lightning.experiments.stored import digest

Kinds = dict[str, Kind]
"""The kind of each feature."""
_MAX_CLASSES = 1000
_MAX_INTEGER_CLASSES = 20
"""A target of integers with more distinct values is taken for a quantity."""
_WRITTEN_BY_PROGRAMS = ("#N/A", "<NA>", "NaN")
_UNTYPED_FORMATS = ("csv", "tsv", "xlsx")
"""The formats that have no null, so that a missing value is spelt as text."""
_MIN_CLASS_ROWS = 3
"""A class needs a row for each of training, validation and test."""


@dataclass(frozen=True)
class TabularData:
    """The rows that have a target, ready for cross-validation."""

    table: pd.DataFrame
    """The features as values of their kinds, and all else as text. The index counts the file's records."""
    kinds: Kinds
    y: NDArray[Any]
    """Each row's index in `classes`, or the quantity."""
    classes: list[str]
    """The names of the classes, or none in a regression."""
    reading: dict[str, Any]
    """How the table was in fact read, as plain JSON, so that `predict` can read other rows alike."""
    groups: Sequence[str] = ()
    """The columns whose values are held out together."""
    ids: Sequence[str] = ()
    """The columns that were left out as ids or row numbers."""

    @property
    def task(self) -> TaskTypes:
        if not self.classes:
            return TaskTypes.REGRESSION
        return TaskTypes.BINARY if len(self.classes) == 2 else TaskTypes.MULTICLASS

    @cached_property
    def key(self) -> str:
        """A digest of the content, however the file was saved."""
        cells = {name: digest(_hashable(column.to_numpy())) for name, column in self.table.items()}
        features = [cells[name] for name in self.kinds]
        return digest(sorted(cells.values()), features, list(self.kinds.values()), self.y, self.classes)


class Target(NamedTuple):
    y: NDArray[Any]
    """Each row's index in `classes`, or its quantity."""
    classes: list[str]
    present: NDArray[np.bool_]
    """A mask of the rows that have a target."""


def _hashable(values: NDArray[Any]) -> Any:
    return np.nan_to_num(values, nan=np.inf) if values.dtype.kind == "f" else values.tolist()


def read_dataset(config: DataConfig, table: pd.DataFrame | None = None) -> TabularData:
    """Read the file `config.path`, or else the frame `table` if that is given."""
    columns, reading = read_columns(config, table)
    target = _read_target(columns, config)
    kinds, ids = _find_features(columns, config, target)
    values = {}
    for name in columns.all:
        if name != config.target and (cells := _role_values(columns, config, name, kinds)) is not None:
            values[name] = cells
    for name in filter(None, (*config.groups, config.within, *config.fold_columns())):
        blank = (pd.isna(values[name]) | (values[name] == "")) & target.present
        if blank.any():
            problem = f"`{name}` is empty, but {config.roles()[name]} needs it in every row. Fill it in."
            raise InputError(f"{columns.table.locate(int(blank.argmax()))}: {problem}")
    for name in config.groups:
        _warn_of_spellings(f"values of `{name}`", columns.all[name].labels)
    series = {name: pd.Series(cells, dtype=cells.dtype) for name, cells in values.items()}
    frame = pd.DataFrame(series, range(columns.table.count))[target.present]
    reading["columns"] = {name: columns.decisions[name] for name in values if name in columns.decisions}
    dataset = TabularData(frame, kinds, target.y[target.present], target.classes, reading, config.groups, ids)
    _log_overview(dataset, config)
    return dataset


def _role_values(columns: Columns, config: DataConfig, name: str, kinds: Kinds) -> NDArray[Any] | None:
    """Return a column as its role needs it, or None if it has no role."""
    if name == config.time_column:
        return _read_times(columns, config, name)
    if name in kinds:
        return columns.values(name, kinds[name])
    as_text = (config.id, config.within, config.fold_column, config.split_column, *config.groups)
    if name == config.stratify and name not in as_text and columns.infer_kind(name) == "number":
        return columns.values(name, "number")
    return columns.all[name].texts() if name in (*as_text, config.stratify) or config.datamodule else None


def _read_times(columns: Columns, config: DataConfig, name: str) -> NDArray[Any]:
    """Return the values of `data.time_column`, which are dates or numbers."""
    column = columns.all[name]
    if (declared := config.types.get(name)) in ("category", "text"):
        raise config.refuse("time_column", f"is `{name}`, a {declared}. Remove it from `data.types`.")
    kind: Any = declared or ("date" if columns.infer_kind(name) == "date" else "number")
    has_values = kind == "number" and column.has_value.any()
    if has_values and not any(map(column.parsed_fraction, column.numbers.values())):
        cell = columns.locate(column, column.first_label(column.has_value))
        raise InputError(f"{cell}, but `data.time_column` needs dates or numbers. Name such a column.")
    return columns.values(name, kind)


def _find_features(columns: Columns, config: DataConfig, target: Target) -> tuple[Kinds, list[str]]:
    """Return the kind of each feature, and the columns that are left out as ids."""
    taken = (config.target, config.id, *config.fold_columns(), *config.groups, *config.drop)
    names = config.features
    if names is None:
        names = [name for name in columns.all if name not in taken]
    if unused := config.types.keys() - {*names, config.target, config.time_column}:
        raise config.refuse("types", f"names `{min(unused)}`, which is no feature. Remove it there.")
    kinds: Kinds = {}
    ids = []
    for name in names:
        if columns.is_empty(name):
            log.warning("The column `%s` is empty, and is left out.", name)
            continue
        kind: Any = config.types.get(name) or _kind_of_feature(columns, name)
        if name == config.time_column:  # `_read_times` reads it.
            kind = "date" if kind == "date" else "number"
        elif _is_an_id(columns, name, kind, target):
            problem = f"The column `{name}` looks like an id or like row numbers"
            if config.features is None and name not in config.types:
                log.warning("%s, and is left out. To use it, give its kind in `data.types`.", problem)
                ids.append(name)
                continue
            log.warning("%s, and is used, as you named it.", problem)
        kinds[name] = kind
    if not kinds and not config.datamodule:
        fix = "Check `data.features` and `data.drop`."
        raise InputError(f"{columns.table.source} has no column left for a feature. {fix}")
    return kinds, ids


def _kind_of_feature(columns: Columns, name: str) -> Kind:
    if name in columns.table.categorical:
        kind = columns.infer_kind(name)
        return "category" if kind == "number" else kind
    if columns.holds_vectors(name):
        fix = "Give each number a column of its own, or leave it out with `data.drop`."
        raise InputError(f"{columns.table.source}: `{name}` holds lists of numbers. {fix}")
    kind = columns.infer_kind(name)
    if kind == "category" and (stray := columns.stray_label(name)):
        message = "The column `%s` has codes such as %r among its numbers, so it is a category."
        log.warning(message, name, stray[:60])
    elif kind == "category" and (padded := columns.padded_label(name)):
        fix = "For a quantity, set it to `number` in `data.types`."
        log.warning("The column `%s` has codes such as %r, so it is a category. %s", name, padded, fix)
    return kind


def _is_an_id(columns: Columns, name: str, kind: Kind, target: Target) -> bool:
    if kind == "number":
        values, y = columns.values(name, kind)[target.present], target.y[target.present]
        return are_row_numbers(name, values, y, has_classes=bool(target.classes))
    return kind == "category" and len(columns.all[name].labels) >= max(10, 0.95 * columns.table.count)


def _log_overview(dataset: TabularData, config: DataConfig) -> None:
    task = f"{dataset.task} of `{config.target}`"
    if dataset.classes:
        counts = zip(dataset.classes, np.bincount(dataset.y), strict=True)
        task += ": " + quoted(f"{name} ({count:,})" for name, count in counts).replace("`", "")
    if dataset.task == TaskTypes.BINARY:
        task += f"; the positive class is {dataset.classes[1]}"
    log.info("%s rows. The task is %s.", f"{len(dataset.y):,}", task)
    for kind in dict.fromkeys(dataset.kinds.values()):
        names = [name for name in dataset.kinds if dataset.kinds[name] == kind]
        log.info("Features of the kind %s: %s.", kind, quoted(names, 50))


def _read_target(columns: Columns, config: DataConfig) -> Target:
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
    _warn_of_spellings("classes", classes)
    return Target(pd.Index(distinct).get_indexer(values).astype(np.int64), classes, present)


def _warn_of_spellings(what: str, labels: list[str]) -> None:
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
