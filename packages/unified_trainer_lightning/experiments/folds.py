"""Decides which rows each fold trains, validates and tests on, and under which regime."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from unified_trainer.utils.errors import InputError, quoted
from unified_trainer_lightning.experiments import Indices, log
from unified_trainer_lightning.experiments.dataset import TabularData
from unified_trainer_lightning.experiments.sections import DataConfig
from unified_trainer_lightning.experiments.stored import EXPERIMENT, FOLDS, digest, read_record

ALL = "all"
_VAL, _TEST, _TRAIN = range(3)
"""The ids of given splits, with which fold 0 uses each as it is named."""
_SPLIT_IDS = {
    **dict.fromkeys(("val", "valid", "validation", "dev"), _VAL),
    **dict.fromkeys(("test", "testing"), _TEST),
    **dict.fromkeys(("train", "training"), _TRAIN),
}
_BINS = 10

FoldIds = NDArray[np.int64]


@dataclass(frozen=True)
class FoldIndices:
    """The rows of one fold of the cross-validation."""

    index: int
    train: Indices
    val: Indices
    test: Indices
    regimes: NDArray[np.object_]
    """Each row's regime, which says whether training has seen its groups. Only held-out rows have one."""

    @cached_property
    def key(self) -> str:
        return digest(*(rows.astype("<i8") for rows in (self.train, self.val, self.test)))


def find_fold_ids(dataset: TabularData, config: DataConfig, seed: int, source: Path) -> tuple[FoldIds, str]:
    """Return each row's fold, and a digest of the table and the settings that decide it.

    The folds saved in `source` come first, since another scikit-learn might assign the rows otherwise.
    """
    seed = seed if config.split_seed is None else config.split_seed
    names = ["groups", "within", "stratify", "n_folds", "fold_column", "split_column"]
    if config.time_column:
        names.append("time_column")
    key = digest(dataset.key, seed, [getattr(config, name) for name in names])
    fold_ids = assign_folds(dataset, config, seed)
    saved = read_record(source / EXPERIMENT).get("folds", {})
    if saved.get("key") == key:
        with suppress(OSError, ValueError):
            stored = pd.read_csv(source / FOLDS, dtype=np.int64).to_numpy()[:, 1:]
            if digest(stored) == saved["parts"]:
                return stored, key
        log.warning("%s is missing or was changed, so the folds are cut anew.", source / FOLDS)
    return fold_ids, key


def assign_folds(dataset: TabularData, config: DataConfig, seed: int) -> FoldIds:
    """Return each row's fold id, as [rows, partitions]: a partition for each group column, or a single one.

    With a time column, the periods are the last partition, or the only one.
    """
    if config.fold_column:
        _refuse_k_fold(config)
        return _given_folds(dataset, config)[:, None]
    if config.split_column:
        return _given_split(dataset, config, seed)[:, None]
    rows = np.arange(len(dataset.y))
    partitions = [_k_fold(dataset, config, seed, name, rows) for name in config.groups]
    if config.time_column:
        if not config.groups:
            _refuse_k_fold(config, needs="`data.groups`, as `data.time_column` alone decides the folds")
        partitions.append(_periods(dataset, config))
    return np.stack(partitions or [_k_fold(dataset, config, seed, None, rows)], 1)


def build_folds(
    dataset: TabularData, config: DataConfig, fold_ids: FoldIds, *, refit: bool
) -> list[FoldIndices]:
    """Return the folds. Fold k validates on the rows with the id k, and tests on those with the next.

    The roles are 0 for training, 1 for validation and 2 for testing, and a row has the highest that any
    partition gives it. With a time column, fold k trains on the periods up to k, validates on the next and
    tests on the one after. A row whose groups disagree with its period is left out.
    """
    count = config.n_folds if config.time_column else int(fold_ids.max()) + 1
    if config.time_column:
        fold_ids, periods = fold_ids[:, :-1], fold_ids[:, -1]
    folds = []
    for index in range(1 if config.split_column else count):
        roles = np.select([fold_ids == index, fold_ids == (index + 1) % count], [1, 2])
        row_roles = highest = roles.max(1, initial=0)
        if config.time_column:
            by_time = np.maximum(periods - index, 0)
            row_roles = np.where(by_time == highest, by_time, -1) if config.groups else by_time
        train, val, test = (np.flatnonzero(row_roles == role) for role in range(3))
        if config.fold_column or config.split_column:
            unseen = _unseen_groups(dataset, config, train)
            if refit:
                unseen[test] &= _unseen_groups(dataset, config, val)[test]
        else:
            unseen = (roles == highest[:, None])[:, : len(config.groups)]
        codes = unseen @ (1 << np.arange(len(config.groups)))
        folds.append(FoldIndices(index, train, val, test, np.array(regime_names(config), object)[codes]))
    return folds


def regime_names(config: DataConfig) -> list[str]:
    """Return all regimes. Bit n of a name's index says whether the value of group column n is new."""
    names = []
    for code in range(2 ** len(config.groups)):
        states = ("unseen" if code >> bit & 1 else "seen" for bit in range(len(config.groups)))
        names.append("_".join(map("{}_{}".format, states, config.groups)) or ALL)
    return names


def check_fold(dataset: TabularData, config: DataConfig, fold: FoldIndices) -> None:
    """Refuse a fold that cannot be trained, and warn of one whose metrics have gaps or leak."""
    stratify = "" if config.time_column else " set `data.stratify: true`,"
    fix = f"Lower `data.n_folds`,{stratify} or merge or remove rare classes."
    causes = "`data.groups`, `data.time_column`" if config.time_column else "`data.groups`"
    for role, rows in (("training", fold.train), ("validation", fold.val), ("test", fold.test)):
        if not len(rows):
            raise InputError(f"Fold {fold.index} has no {role} rows. Check {causes} and `data.n_folds`.")
        present = set(np.unique(dataset.y[rows]).tolist())
        if absent := [name for index, name in enumerate(dataset.classes) if index not in present]:
            problem = f"The class {quoted(absent)} is absent from the {role} rows of fold {fold.index}"
            if rows is fold.train:
                raise InputError(f"{problem}, so no model could learn it. {fix}")
            log.warning("%s, so some metrics are undefined there. %s", problem, fix)
        regimes = set(fold.regimes[rows])
        if rows is fold.train or not config.groups:
            continue
        if config.fold_column or config.split_column:
            if leaks := sorted(regimes & {regime_names(config)[0]}):
                problem = f"In fold {fold.index}, the given {role} rows share groups with training"
                log.warning("%s: %s.", problem, quoted(leaks))
        elif empty := [name for name in regime_names(config)[1:] if name not in regimes]:
            log.warning("Fold %d has no %s rows in %s, which is skipped.", fold.index, role, quoted(empty))


def _unseen_groups(dataset: TabularData, config: DataConfig, train: Indices) -> NDArray[np.bool_]:
    """Return whether each row's group is absent from the rows `train`, as [rows, group columns]."""
    columns = [~dataset.table[name].isin(dataset.table[name].iloc[train]) for name in config.groups]
    return np.array(columns, bool).reshape(len(columns), len(dataset.y)).T


def _k_fold(dataset: TabularData, config: DataConfig, seed: int, name: str | None, rows: Indices) -> FoldIds:
    """Return the fold id of each of these rows. The values of the group column `name` stay together."""
    table, count = dataset.table.iloc[rows], config.n_folds
    strata = _strata(dataset, config)
    if name and config.within and (table.groupby(name)[config.within].nunique() > 1).any():
        problem = f"is `{config.within}`, but a `{name}` has several values of it. Remove it."
        raise config.refuse("within", problem)
    if strata is None:
        splitter_class = GroupKFold if name else KFold
    else:
        splitter_class = StratifiedGroupKFold if name else StratifiedKFold
    splitter = splitter_class(count, shuffle=True, random_state=seed)
    fold_ids = np.empty(len(rows), np.int64)
    levels = table.groupby(config.within).indices if config.within else {None: np.arange(len(rows))}
    for level, members in levels.items():
        groups = pd.factorize(table[name].iloc[members], sort=True)[0] if name else None
        size = len(members) if groups is None else groups.max() + 1
        if size < count:
            where = f" where `{config.within}` is {level}" if config.within else ""
            what = f"groups in `{name}`" if name else "rows"
            fix = "Lower `data.n_folds`" if size >= 3 else "At least 3 are needed: use other `data.groups`"
            raise InputError(f"There are only {size} {what}{where}, too few for {count} folds. {fix}.")
        labels = None if strata is None else strata[rows[members]]
        if labels is not None and np.bincount(labels).max() < count:
            labels = np.zeros_like(labels)
        with warnings.catch_warnings(action="ignore"):  # `check_fold` names a rare class.
            for fold_id, (_, held_out) in enumerate(splitter.split(members, labels, groups)):
                fold_ids[members[held_out]] = fold_id
    return fold_ids


def _periods(dataset: TabularData, config: DataConfig) -> FoldIds:
    """Return each row's period, among `n_folds` + 2 of about equal size. Equal times stay together."""
    _, codes, counts = np.unique(dataset.table[config.time_column], return_inverse=True, return_counts=True)
    needed = config.n_folds + 2
    if len(counts) < needed:
        fix = "Lower `data.n_folds`" if len(counts) >= 5 else "Use a finer time, or `data.split_column`"
        problem = f"has {len(counts)} distinct times, but {config.n_folds} folds need {needed}."
        raise config.refuse("time_column", f"{problem} {fix}.")
    before, starts = np.cumsum(counts) - counts, [0]
    for left in range(needed, 1, -1):  # Each period takes an equal fraction of the rows that are left.
        goal = before[starts[-1]] + (len(codes) - before[starts[-1]]) / left
        starts.append(int(np.clip(abs(before - goal).argmin(), starts[-1] + 1, len(counts) - left + 1)))
    return np.searchsorted(starts, codes, "right").astype(np.int64) - 1


def _strata(dataset: TabularData, config: DataConfig) -> NDArray[Any] | None:
    """Return each row's stratum, if the folds are stratified. A quantity is stratified by its deciles."""
    if not config.stratify:
        return None
    is_target = config.stratify in (True, config.target)
    values = pd.Series(dataset.y) if is_target else dataset.table[config.stratify]
    if values.dtype.kind == "f" and values.nunique() > _BINS:
        values = pd.qcut(values, _BINS, labels=False, duplicates="drop")
    return pd.factorize(values, sort=True, use_na_sentinel=False)[0]


def _refuse_k_fold(config: DataConfig, *more: str, needs: str = "folds of our making") -> None:
    """Refuse the settings of random folds. `stratify: true` is a file's default, so only a name counts."""
    named = ["stratify"] if isinstance(config.stratify, str) else []
    config.refuse_unused(["within", "split_seed", *named, *more], needs)


def _given_folds(dataset: TabularData, config: DataConfig) -> FoldIds:
    column = dataset.table[config.fold_column]
    numbers = pd.to_numeric(column, errors="coerce")
    fold_ids, names = pd.factorize(column if numbers.isna().any() else numbers, sort=True)
    if not 3 <= len(names) <= 100:
        problem = f"has {len(names):,} distinct values, but it needs 3 to 100. Or use `data.split_column`."
        raise config.refuse("fold_column", problem)
    if config.n_folds != len(names):
        config.refuse_unused(["n_folds"], f"folds of our making: `data.fold_column` gives {len(names)}")
    return fold_ids.astype(np.int64)


def _given_split(dataset: TabularData, config: DataConfig, seed: int) -> FoldIds:
    column = dataset.table[config.split_column].astype(str).str.lower()
    unknown = sorted(set(column) - set(_SPLIT_IDS))
    if unknown or not {_TEST, _TRAIN} <= set(column.map(_SPLIT_IDS)):
        problem = f"has {quoted(unknown or set(column))}. It should have train, test and maybe val."
        raise config.refuse("split_column", problem)
    fold_ids = column.map(_SPLIT_IDS).to_numpy(np.int64, copy=True)
    if (fold_ids == _VAL).any():
        _refuse_k_fold(config, "n_folds")
        return fold_ids
    message = "`%s` has no validation rows, so 1 in %d of the training rows serve."
    log.info(message, config.split_column, config.n_folds)
    train = np.flatnonzero(fold_ids == _TRAIN)
    inner_ids = _k_fold(dataset, config, seed, next(iter(config.groups), None), train)
    fold_ids[train[inner_ids == 0]] = _VAL
    return fold_ids
