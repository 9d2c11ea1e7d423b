"""The table as an experiment sees it: a target, features of known kinds, and the other columns."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.config.section import as_user_path
from unified_trainer.data.table import Table, read_table
from unified_trainer.errors import InputError, check_choice, listed
from unified_trainer_lightning.experiments.cells import label_of
from unified_trainer_lightning.experiments.columns import Columns
from unified_trainer_lightning.experiments.data_config import DataConfig, Kind
from unified_trainer_lightning.experiments.enums import TaskTypes
from unified_trainer_lightning.experiments.stored import digest

log = logging.getLogger("unified_trainer.experiments")

Rows = NDArray[np.intp]

_MOST_CLASSES, _MOST_WHOLE_NUMBERS = 1000, 20
"""A target of whole numbers with more distinct values than the second is taken for a quantity."""


@dataclass(frozen=True)
class Study:
    table: pd.DataFrame
    """Features as their kinds have them, and all else as text. The index counts the file's records."""
    kinds: dict[str, Kind]
    """Of the features."""
    y: NDArray[Any]
    """The class's place in `classes`, or the quantity."""
    classes: list[str]
    """Empty for a regression."""
    reading: dict[str, Any]
    """How the table was in fact read, as plain JSON, so that `predict` can read other rows alike."""

    @property
    def task(self) -> TaskTypes:
        many = TaskTypes.MULTICLASS if self.classes else TaskTypes.REGRESSION
        return TaskTypes.BINARY if len(self.classes) == 2 else many

    @cached_property
    def key(self) -> str:
        """Of the content, however the file was saved."""
        cells = {name: digest(_hashable(column.to_numpy())) for name, column in self.table.items()}
        features = [cells[name] for name in self.kinds]
        return digest(sorted(cells.values()), features, list(self.kinds.values()), self.y, self.classes)


def _hashable(values: NDArray[Any]) -> Any:
    return np.nan_to_num(values, nan=np.inf) if values.dtype.kind == "f" else values.tolist()


def open_study(config: DataConfig, table: pd.DataFrame | None = None) -> Study:
    """Read the file `config.path`, or the frame `table` in its place."""
    roles = config.roles()
    if table is not None:
        cells = Table(
            Path("The frame"), {str(n): c.tolist() for n, c in table.items()}, range(len(table)), None
        )
    elif config.path is None:
        raise config.refuse("path", "is missing. Set it, or give `run_experiment` a frame as `table`.")
    else:
        path = as_user_path(Path(config.path))
        cells = read_table(path, roles, encoding=config.encoding, sheet=config.sheet)
    columns = Columns(cells, config.decimal, config.day_first)
    y, classes, has_target = _target(columns, config)
    kinds = _features(columns, config)
    as_text = (config.id, config.within, config.fold_column, config.split_column, *config.groups)
    values = {}
    for name, column in columns.all.items():
        if name == config.target:
            continue
        if name in kinds:
            values[name] = columns.values(name, kinds[name])
        elif name == config.stratify and name not in as_text and columns.kind_of(name) == "number":
            values[name] = columns.values(name, "number")
        elif name in (*as_text, config.stratify) or config.datamodule:
            values[name] = np.array(column.labels, object)[column.codes]
    for name in filter(None, (*config.groups, config.within, config.fold_column, config.split_column)):
        if (blank := (pd.isna(values[name]) | (values[name] == "")) & has_target).any():
            raise InputError(
                f"{columns.place(int(blank.argmax()))}: `{name}` is empty, but {roles[name]} needs it in "
                "every row. Fill it in."
            )
    for name in config.groups:
        _warn_of_spellings(f"values of `{name}`", columns.all[name].labels)
    series = {name: pd.Series(one, dtype=one.dtype) for name, one in values.items()}
    frame = pd.DataFrame(series, range(columns.count))
    study = Study(frame[has_target], kinds, y[has_target], classes, {})
    _announce(study, config)
    return study


def _target(columns: Columns, config: DataConfig) -> tuple[NDArray[Any], list[str], NDArray[np.bool_]]:
    name, task = config.target, config.task
    others = config.id, config.within, config.fold_column, config.split_column
    if name in (*config.groups, *(config.features or ()), *others):
        raise config.refuse("target", f"is `{name}`, which has another role too. Give it only one.")
    kind = "number" if task == TaskTypes.REGRESSION else config.types.get(name) or columns.kind_of(name)
    values = columns.values(name, "number" if kind == "number" else "category")
    present = ~np.isnan(values) if kind == "number" else values != ""
    if missing := columns.count - int(present.sum()):
        first = columns.place(int(present.argmin()))
        problem = f"The target `{name}` is missing in {missing} rows"
        log.warning("%s, which are left out. The first is %s.", problem, first)
    distinct = np.sort(pd.unique(values[present]))
    if len(distinct) < 2:
        raise config.refuse(
            "target", f"is `{name}`, which has {len(distinct)} distinct values. Name another."
        )
    is_quantity = kind == "number" and (len(distinct) > _MOST_WHOLE_NUMBERS or (distinct % 1).any())
    if task == TaskTypes.REGRESSION or (task is None and is_quantity and len(distinct) > 2):
        config.refuse_unused(["positive"], "two classes")
        return values, [], present
    if len(distinct) > min(_MOST_CLASSES, present.sum() / 2) or (
        task and (task == TaskTypes.BINARY) != (len(distinct) == 2)
    ):
        raise config.refuse(
            "target",
            f"is `{name}`, which has {len(distinct):,} classes in {present.sum():,} rows. That is no "
            f"{task or 'classification'}: check the column, and `data.task`.",
        )
    classes = [label_of(one) for one in distinct.tolist()]
    if len(classes) > 2:
        config.refuse_unused(["positive"], "two classes")
    elif config.positive is not None:
        check_choice("`data.positive`", label_of(config.positive), classes)
        if classes[0] == label_of(config.positive):
            classes, distinct = classes[::-1], distinct[::-1]
    _warn_of_spellings("classes", classes)
    return pd.Index(distinct).get_indexer(values).astype(np.int64), classes, present


def _warn_of_spellings(what: str, labels: list[str]) -> None:
    counts = Counter(label.casefold() for label in labels)
    if alike := [label for label in labels if counts[label.casefold()] > 1]:
        log.warning("Some %s differ only in letter case, and count apart: %s.", what, listed(alike))


def _features(columns: Columns, config: DataConfig) -> dict[str, Kind]:
    taken = (config.target, config.id, config.fold_column, config.split_column, *config.groups, *config.drop)
    names = (
        [name for name in columns.all if name not in taken] if config.features is None else config.features
    )
    for name in config.types.keys() - {*names, config.target}:
        raise config.refuse("types", f"names `{name}`, which is no feature. Remove it there.")
    kinds: dict[str, Kind] = {}
    for name in names:
        if not columns.all[name].has_value.any():
            log.warning("The column `%s` is empty, and is left out.", name)
            continue
        kind: Any = config.types.get(name) or columns.kind_of(name)
        if name not in config.types and columns.holds_vectors(name):
            raise InputError(
                f"{columns.path}: `{name}` holds lists of numbers. Give each number a column of its own, or "
                "leave it out with `data.drop`."
            )
        if name not in config.types and kind == "category" and (stray := columns.stray_label(name)):
            problem = f"The column `{name}` has mostly numbers, but cells such as {stray[:60]!r} too"
            log.warning("%s, so it is a category. Empty those cells to have numbers.", problem)
        if columns.looks_like_an_id(name, kind):
            is_named = config.features is not None or name in config.types
            fate = (
                "is used, as you named it"
                if is_named
                else "is left out. To use it, give its kind in `data.types`"
            )
            log.warning("The column `%s` looks like an id, with a value for each row, and %s.", name, fate)
            if not is_named:
                continue
        kinds[name] = kind
    if not kinds and not config.datamodule:
        raise InputError(
            f"{columns.path} has no column left for a feature. Check `data.features` and `data.drop`."
        )
    return kinds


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
