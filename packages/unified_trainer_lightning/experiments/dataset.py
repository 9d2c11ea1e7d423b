"""The table as an experiment sees it: a target, features of known kinds, and the other columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.utils.errors import InputError, quoted
from unified_trainer_lightning.experiments import log
from unified_trainer_lightning.experiments.columns import Columns
from unified_trainer_lightning.experiments.enums import TaskTypes
from unified_trainer_lightning.experiments.reading import read_columns
from unified_trainer_lightning.experiments.row_numbers import are_row_numbers
from unified_trainer_lightning.experiments.sections import DataConfig, Kind
from unified_trainer_lightning.experiments.stored import digest
from unified_trainer_lightning.experiments.target import Target, read_target, warn_of_spellings

Kinds = dict[str, Kind]
"""The kind of each feature."""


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


def _hashable(values: NDArray[Any]) -> Any:
    return np.nan_to_num(values, nan=np.inf) if values.dtype.kind == "f" else values.tolist()


def read_dataset(config: DataConfig, table: pd.DataFrame | None = None) -> TabularData:
    """Read the file `config.path`, or else the frame `table` if that is given."""
    columns, reading = read_columns(config, table)
    target = read_target(columns, config)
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
        warn_of_spellings(f"values of `{name}`", columns.all[name].labels)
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
