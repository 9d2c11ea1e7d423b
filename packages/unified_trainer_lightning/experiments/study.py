"""The table as an experiment sees it: a target, features of known kinds, and the other columns."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.utils.errors import InputError, listed
from unified_trainer_lightning.experiments.columns import Columns
from unified_trainer_lightning.experiments.data_config import DataConfig, Kind
from unified_trainer_lightning.experiments.enums import TaskTypes
from unified_trainer_lightning.experiments.reading import open_columns
from unified_trainer_lightning.experiments.row_numbers import are_row_numbers
from unified_trainer_lightning.experiments.stored import digest
from unified_trainer_lightning.experiments.target import Target, read_target, warn_of_spellings

log = logging.getLogger("unified_trainer.experiments")

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Study:
    table: pd.DataFrame
    """Features as their kinds have them, and all else as text. The index counts the file's records."""
    kinds: dict[str, Kind]
    """The kind of each feature."""
    y: NDArray[Any]
    """The class's place in `classes`, or the quantity."""
    classes: list[str]
    """Empty for a regression."""
    reading: dict[str, Any]
    """How the table was in fact read, as plain JSON, so that `predict` can read other rows alike."""
    groups: Sequence[str] = ()
    """The columns whose values are held out together."""
    ids: Sequence[str] = ()
    """The columns that were left out as ids or row numbers."""

    @property
    def task(self) -> TaskTypes:
        many = TaskTypes.MULTICLASS if self.classes else TaskTypes.REGRESSION
        return TaskTypes.BINARY if len(self.classes) == 2 else many

    @cached_property
    def key(self) -> str:
        """A digest of the content, however the file was saved."""
        cells = {name: digest(_hashable(column.to_numpy())) for name, column in self.table.items()}
        features = [cells[name] for name in self.kinds]
        return digest(sorted(cells.values()), features, list(self.kinds.values()), self.y, self.classes)


def _hashable(values: NDArray[Any]) -> Any:
    return np.nan_to_num(values, nan=np.inf) if values.dtype.kind == "f" else values.tolist()


def open_study(config: DataConfig, table: pd.DataFrame | None = None) -> Study:
    """Read the file `config.path`, or the frame `table` in its place."""
    columns, reading = open_columns(config, table)
    target = read_target(columns, config)
    kinds, ids = _features(columns, config, target)
    values = {
        name: cells
        for name in columns.all
        if name != config.target and (cells := _values(columns, config, name, kinds)) is not None
    }
    cuts = config.within, config.fold_column, config.split_column, config.time_column
    for name in filter(None, (*config.groups, *cuts)):
        if (blank := (pd.isna(values[name]) | (values[name] == "")) & target.present).any():
            raise InputError(
                f"{columns.place(int(blank.argmax()))}: `{name}` is empty, but {config.roles()[name]} needs "
                "it in every row. Fill it in."
            )
    for name in config.groups:
        warn_of_spellings(f"values of `{name}`", columns.all[name].labels)
    series = {name: pd.Series(cells, dtype=cells.dtype) for name, cells in values.items()}
    frame = pd.DataFrame(series, range(columns.count))[target.present]
    reading["columns"] = {name: columns.decisions[name] for name in values if name in columns.decisions}
    study = Study(frame, kinds, target.y[target.present], target.classes, reading, config.groups, ids)
    _announce(study, config)
    return study


def _values(columns: Columns, config: DataConfig, name: str, kinds: dict[str, Kind]) -> NDArray[Any] | None:
    """Return a column as its role needs it, or None if it has no role."""
    if name == config.time_column:
        return _times(columns, config, name)
    if name in kinds:
        return columns.values(name, kinds[name])
    as_text = (config.id, config.within, config.fold_column, config.split_column, *config.groups)
    if name == config.stratify and name not in as_text and columns.kind_of(name) == "number":
        return columns.values(name, "number")
    return columns.all[name].texts() if name in (*as_text, config.stratify) or config.datamodule else None


def _times(columns: Columns, config: DataConfig, name: str) -> NDArray[Any]:
    column = columns.all[name]
    if (declared := config.types.get(name)) in ("category", "text"):
        raise config.refuse("time_column", f"is `{name}`, a {declared}. Remove it from `data.types`.")
    kind: Any = declared or ("date" if columns.kind_of(name) == "date" else "number")
    if (
        kind == "number"
        and column.has_value.any()
        and not any(map(column.share_read, column.numbers.values()))
    ):
        place = columns.first_place(column, column.labels[int(column.has_value.argmax())])
        raise InputError(f"{place}, but `data.time_column` needs dates or numbers. Name such a column.")
    return columns.values(name, kind)


def _features(columns: Columns, config: DataConfig, target: Target) -> tuple[dict[str, Kind], list[str]]:
    """Return the kind of each feature, and the columns that are left out as ids."""
    cuts = config.fold_column, config.split_column, config.time_column
    taken = (config.target, config.id, *cuts, *config.groups, *config.drop)
    names = (
        [name for name in columns.all if name not in taken] if config.features is None else config.features
    )
    for name in config.types.keys() - {*names, config.target, config.time_column}:
        raise config.refuse("types", f"names `{name}`, which is no feature. Remove it there.")
    kinds: dict[str, Kind] = {}
    ids = []
    for name in names:
        if columns.is_empty(name):
            log.warning("The column `%s` is empty, and is left out.", name)
            continue
        kind: Any = config.types.get(name) or _kind_of_feature(columns, name)
        if name == config.time_column:  # `_times` reads it.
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
        raise InputError(
            f"{columns.source} has no column left for a feature. Check `data.features` and `data.drop`."
        )
    return kinds, ids


def _kind_of_feature(columns: Columns, name: str) -> Kind:
    if name in columns.categorical:
        kind = columns.kind_of(name)
        return "category" if kind == "number" else kind
    if columns.holds_vectors(name):
        raise InputError(
            f"{columns.source}: `{name}` holds lists of numbers. Give each number a column of its own, or "
            "leave it out with `data.drop`."
        )
    if (kind := columns.kind_of(name)) == "category" and (stray := columns.stray_label(name)):
        log.warning(
            "The column `%s` has codes such as %r among its numbers, so it is a category.", name, stray[:60]
        )
    elif kind == "category" and (padded := columns.padded_label(name)):
        log.warning(
            "The column `%s` has codes such as %r, so it is a category. For a quantity, set it to `number` "
            "in `data.types`.",
            name,
            padded,
        )
    return kind


def _is_an_id(columns: Columns, name: str, kind: Kind, target: Target) -> bool:
    if kind == "number":
        values, y = columns.values(name, kind)[target.present], target.y[target.present]
        return are_row_numbers(name, values, y, has_classes=bool(target.classes))
    return kind == "category" and len(columns.all[name].labels) >= max(10, 0.95 * columns.count)


def _announce(study: Study, config: DataConfig) -> None:
    counts: Any = np.bincount(study.y) if study.classes else []
    classes = listed(f"{name} ({count:,})" for name, count in zip(study.classes, counts, strict=True))
    what = f": {classes.replace('`', '')}" if study.classes else ""
    positive = f"; the positive class is {study.classes[1]}" if study.task == TaskTypes.BINARY else ""
    log.info(
        "%s rows. The task is %s of `%s`%s%s.", f"{len(study.y):,}", study.task, config.target, what, positive
    )
    by_kind = defaultdict(list)
    for name, kind in study.kinds.items():
        by_kind[kind].append(name)
    for kind, names in by_kind.items():
        log.info("Features of the kind %s: %s.", kind, listed(names, 50))
