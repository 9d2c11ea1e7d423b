"""Which rows each fold trains, validates and tests on, and under which regime."""

import logging
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import model_selection

from unified_trainer.utils.errors import InputError, listed
from unified_trainer_lightning.experiments.data_config import DataConfig
from unified_trainer_lightning.experiments.stored import digest
from unified_trainer_lightning.experiments.study import Rows, Study

log = logging.getLogger("unified_trainer.experiments")

ALL = "all"
_SPLITS = {
    "val": 0,
    "valid": 0,
    "validation": 0,
    "dev": 0,
    "test": 1,
    "testing": 1,
    "train": 2,
    "training": 2,
}
"""The part of each, so that fold 0 has them as they are named."""
_BINS = 10


@dataclass(frozen=True)
class Split:
    index: int
    train: Rows
    val: Rows
    test: Rows
    regimes: NDArray[np.object_]
    """For each row of the study. Those of training rows mean nothing."""

    @cached_property
    def key(self) -> str:
        return digest(*(rows.astype("<i8") for rows in (self.train, self.val, self.test)))


def cut_settings(config: DataConfig) -> list[Any]:
    """Return the settings on which the folds depend. Stored folds are found by a digest of this list."""
    names = ["groups", "within", "stratify", "n_folds", "fold_column", "split_column"]
    if config.time_column:
        names.append("time_column")
    return [getattr(config, name) for name in names]


def cut(study: Study, config: DataConfig, seed: int) -> NDArray[np.int64]:
    """Return each row's part, as [rows, cuts]: one cut for each group column, or else a single one.

    With a time column, the periods are the last cut, or the only one.
    """
    if config.fold_column:
        _refuse_our_cut(config)
        return _given_folds(study, config)[:, None]
    if config.split_column:
        return _given_split(study, config, seed)[:, None]
    everything = np.arange(len(study.y))
    if not config.time_column:
        return np.stack([_cut(study, config, seed, name, everything) for name in config.groups or [None]], 1)
    if not config.groups:
        _refuse_our_cut(config, needs="`data.groups`, as `data.time_column` alone decides the folds")
    by_group = [_cut(study, config, seed, name, everything) for name in config.groups]
    return np.stack([*by_group, _periods(study, config)], 1)


def splits_of(study: Study, config: DataConfig, parts: NDArray[np.int64], *, refit: bool) -> list[Split]:
    """Return the folds. Fold k validates on part k and tests on the next.

    A row has the later of the roles that its cuts give it. With a time column, fold k trains on the periods
    up to k, validates on the next and tests on the one after. A row whose groups disagree is left out.
    """
    count, splits = int(parts.max()) + 1, []
    if config.time_column:
        count, parts, periods = config.n_folds, parts[:, :-1], parts[:, -1]
    for index in range(1 if config.split_column else count):
        roles = (parts == index) + 2 * (parts == (index + 1) % count)
        own = latest = roles.max(1, initial=0)
        if config.time_column:
            by_time = np.maximum(periods - index, 0)
            own = np.where(by_time == latest, by_time, -1) if config.groups else by_time
        train, val, test = (np.flatnonzero(own == role) for role in range(3))
        if config.fold_column or config.split_column:
            unseen = _not_trained_on(study, config, train)
            if refit:
                unseen[test] &= _not_trained_on(study, config, val)[test]
        else:
            unseen = (roles == latest[:, None])[:, : len(config.groups)]
        codes = unseen @ (1 << np.arange(len(config.groups)))
        splits.append(Split(index, train, val, test, np.array(regime_names(config), object)[codes]))
    return splits


def regime_names(config: DataConfig) -> list[str]:
    """Bit n of a name's place says whether the value of group column n is new."""
    return [
        "_".join(
            f"{'unseen' if code >> bit & 1 else 'seen'}_{name}" for bit, name in enumerate(config.groups)
        )
        or ALL
        for code in range(2 ** len(config.groups))
    ]


def check_split(study: Study, config: DataConfig, split: Split) -> None:
    stratify = "" if config.time_column else " set `data.stratify: true`,"
    fix = f"Lower `data.n_folds`,{stratify} or merge or remove rare classes."
    causes = "`data.groups`, `data.time_column`" if config.time_column else "`data.groups`"
    for role, rows in (("training", split.train), ("validation", split.val), ("test", split.test)):
        if not len(rows):
            raise InputError(f"Fold {split.index} has no {role} rows. Check {causes} and `data.n_folds`.")
        present = set(np.unique(study.y[rows]).tolist())
        if absent := [name for at, name in enumerate(study.classes) if at not in present]:
            problem = f"The class {listed(absent)} is absent from the {role} rows of fold {split.index}"
            if rows is split.train:
                raise InputError(f"{problem}, so no model could learn it. {fix}")
            log.warning("%s, so some metrics are undefined there. %s", problem, fix)
        found = set(split.regimes[rows])
        if rows is split.train or not config.groups:
            continue
        if config.fold_column or config.split_column:
            if leaks := sorted(found & {regime_names(config)[0]}):
                problem = f"In fold {split.index}, the given {role} rows share groups with training"
                log.warning("%s: %s.", problem, listed(leaks))
        elif empty := [name for name in regime_names(config)[1:] if name not in found]:
            log.warning("Fold %d has no %s rows in %s, which is skipped.", split.index, role, listed(empty))


def _not_trained_on(study: Study, config: DataConfig, train: Rows) -> NDArray[np.bool_]:
    columns = [~study.table[name].isin(study.table[name].iloc[train]) for name in config.groups]
    return np.array(columns, bool).reshape(len(columns), len(study.y)).T


def _cut(study: Study, config: DataConfig, seed: int, name: str | None, rows: Rows) -> NDArray[np.int64]:
    """Return the part of each of these rows, cut by the group column `name`."""
    table, strata, count = study.table.iloc[rows], _strata(study, config), config.n_folds
    if name and config.within and (table.groupby(name)[config.within].nunique() > 1).any():
        raise config.refuse(
            "within", f"is `{config.within}`, but a `{name}` has several values of it. Remove it."
        )
    kind = f"{'Stratified' * (strata is not None)}{'Group' * bool(name)}KFold"
    splitter = getattr(model_selection, kind)(count, shuffle=True, random_state=seed)
    parts = np.empty(len(rows), np.int64)
    levels = table.groupby(config.within).indices if config.within else {None: np.arange(len(rows))}
    for level, own in levels.items():
        groups = pd.factorize(table[name].iloc[own], sort=True)[0] if name else None
        if (size := len(own) if groups is None else groups.max() + 1) < count:
            where = f" where `{config.within}` is {level}" if config.within else ""
            what = f"groups in `{name}`" if name else "rows"
            fix = "Lower `data.n_folds`" if size >= 3 else "At least 3 are needed: use other `data.groups`"
            raise InputError(f"There are only {size} {what}{where}, too few for {count} folds. {fix}.")
        labels = None if strata is None else strata[rows[own]]
        if labels is not None and np.bincount(labels).max() < count:
            labels = np.zeros_like(labels)
        with warnings.catch_warnings(action="ignore"):  # `check_split` names a rare class.
            for part, (_, held_out) in enumerate(splitter.split(own, labels, groups)):
                parts[own[held_out]] = part
    return parts


def _periods(study: Study, config: DataConfig) -> NDArray[np.int64]:
    """Cut the rows into `n_folds` + 2 periods of about equal size. Equal times stay together."""
    _, codes, counts = np.unique(study.table[config.time_column], return_inverse=True, return_counts=True)
    if len(counts) < (needed := config.n_folds + 2):
        fix = "Lower `data.n_folds`" if len(counts) >= 5 else "Use a finer time, or `data.split_column`"
        raise config.refuse(
            "time_column",
            f"has {len(counts)} distinct times, but {config.n_folds} folds need {needed}. {fix}.",
        )
    before, starts = np.cumsum(counts) - counts, [0]
    for left in range(needed, 1, -1):  # Each period takes its share of the rows that are left.
        goal = before[starts[-1]] + (len(codes) - before[starts[-1]]) / left
        starts.append(int(np.clip(abs(before - goal).argmin(), starts[-1] + 1, len(counts) - left + 1)))
    return np.searchsorted(starts, codes, "right").astype(np.int64) - 1


def _strata(study: Study, config: DataConfig) -> NDArray[Any] | None:
    """A quantity is stratified by its deciles."""
    if not config.stratify:
        return None
    values = pd.Series(study.y) if config.stratify in (True, config.target) else study.table[config.stratify]
    if values.dtype.kind == "f" and values.nunique() > _BINS:
        values = pd.qcut(values, _BINS, labels=False, duplicates="drop")
    return pd.factorize(values, sort=True, use_na_sentinel=False)[0]


def _refuse_our_cut(config: DataConfig, *more: str, needs: str = "folds of our making") -> None:
    """Refuse the settings of a random cut. `stratify: true` is a file's default, so only a name counts."""
    named = ["stratify"] if isinstance(config.stratify, str) else []
    config.refuse_unused(["within", "split_seed", *named, *more], needs)


def _given_folds(study: Study, config: DataConfig) -> NDArray[np.int64]:
    column = study.table[config.fold_column]
    numbers = pd.to_numeric(column, errors="coerce")
    parts, names = pd.factorize(column if numbers.isna().any() else numbers, sort=True)
    if not 3 <= len(names) <= 100:
        raise config.refuse(
            "fold_column",
            f"has {len(names):,} distinct values, but it needs 3 to 100. Or use `data.split_column`.",
        )
    if config.n_folds != len(names):
        config.refuse_unused(["n_folds"], f"folds of our making: `data.fold_column` gives {len(names)}")
    return parts.astype(np.int64)


def _given_split(study: Study, config: DataConfig, seed: int) -> NDArray[np.int64]:
    column = study.table[config.split_column].astype(str).str.lower()
    if (other := sorted(set(column) - set(_SPLITS))) or not {1, 2} <= set(column.map(_SPLITS)):
        raise config.refuse(
            "split_column", f"has {listed(other or set(column))}. It should have train, test and maybe val."
        )
    parts = column.map(_SPLITS).to_numpy(np.int64, copy=True)
    if (parts == 0).any():
        _refuse_our_cut(config, "n_folds")
        return parts
    log.info(
        "`%s` has no validation rows, so 1 in %d of the training rows serve.",
        config.split_column,
        config.n_folds,
    )
    train = np.flatnonzero(parts == 2)
    parts[train[_cut(study, config, seed, next(iter(config.groups), None), train) == 0]] = 0
    return parts
