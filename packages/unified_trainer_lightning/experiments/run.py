"""Runs an experiment, or what is left of it."""

import json
import logging
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from unified_trainer.disk import write_whole
from unified_trainer.errors import InputError, check_choice, write_failure
from unified_trainer_lightning.experiments import metrics
from unified_trainer_lightning.experiments.config import Experiment, load_experiment
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.features import FeatureCache
from unified_trainer_lightning.experiments.folds import Split, check_split, cut, cut_settings, splits_of
from unified_trainer_lightning.experiments.model_config import ModelDL
from unified_trainer_lightning.experiments.plots import draw_plots
from unified_trainer_lightning.experiments.predictions import PREDICTIONS, read_predictions, write_csv
from unified_trainer_lightning.experiments.results import Row, results_of
from unified_trainer_lightning.experiments.search import Trial, monitor_of, trials_of
from unified_trainer_lightning.experiments.stored import EXPERIMENT, digest, read_record, write_record
from unified_trainer_lightning.experiments.study import Study, open_study
from unified_trainer_lightning.experiments.tables import as_markdown, as_plain_text
from unified_trainer_lightning.experiments.units import Unit, family

log = logging.getLogger("unified_trainer.experiments")

_FOLDS, _RESULTS = "folds.csv", ("results.json", "results.md")


@dataclass(frozen=True)
class ExperimentResult:
    """`str` gives the tables of the test split."""

    rows: list[dict[str, Any]]
    """Those of `results.json`."""
    output_dir: Path | None
    """None after a `fast_dev_run`, which keeps nothing."""

    def __str__(self) -> str:
        return as_plain_text(self.rows)


def run_experiment(
    config: str | os.PathLike[str] | Mapping[str, Any], *overrides: str, table: pd.DataFrame | None = None
) -> ExperimentResult:
    """Run a config file, a mapping, or what Hydra has composed. Finished folds and trials are skipped.

    The frame `table` stands in the place of `data.path`.
    Raises `InputError` for a bad config or table, and `Interrupted` after saving a neural model on a signal.
    """
    experiment = load_experiment(config, *overrides)
    study = open_study(experiment.data, table)
    mode, root = experiment.trainer.run_mode, experiment.output_dir
    if mode == RunModes.FAST_DEV_RUN:
        with tempfile.TemporaryDirectory() as scratch:
            return ExperimentResult(_run(experiment, study, Path(scratch)), None)
    if mode == RunModes.DEBUG and (root := root / "debug").joinpath(EXPERIMENT).exists():
        shutil.rmtree(root)
    try:
        return ExperimentResult(_run(experiment, study, root), root)
    except OSError as error:
        if error.errno is None or (error.filename and not Path(error.filename).is_relative_to(root)):
            raise
        raise write_failure(root, error) from error


def _run(config: Experiment, study: Study, root: Path) -> list[Row]:
    source, mode = config.eval_path or root, config.trainer.run_mode
    parts, cut_key = _parts(config, study, source)
    splits = splits_of(study, config.data, parts, refit=config.refit)
    if (only := config.data.fold_index) is not None and only >= len(splits):
        raise config.data.refuse("fold_index", f"is {only}, but the folds are 0 to {len(splits) - 1}.")
    if only is None and mode == RunModes.FAST_DEV_RUN:
        only = 0
    own = splits if only is None else [splits[only]]
    for split in own:
        check_split(study, config.data, split)
    trials = [trials_of(model, config.trainer, seed) for model in config.models for seed in config.seeds]
    units = [Unit(config, study, split, one, root) for split in splits for one in trials]
    to_do = [unit for unit in units if any(unit.split is one for one in own)]
    if done := [unit for unit in to_do if mode != RunModes.TEST and unit.is_done()]:
        log.info("%d of %d fits are finished already, and are skipped.", len(done), len(to_do))
    _check_models(config, study, own, [one for each in trials[:: len(config.seeds)] for one in each])
    if mode == RunModes.TEST and source != root and _is_foreign(root, ("fold_index=*/*/seed=*/trial-*",)):
        raise InputError(
            f"`output_dir` {root} holds models of its own. For `eval_path`'s scores, name another."
        )
    for unit in to_do if mode == RunModes.TEST else ():
        unit.check_saved(source)  # Before the folder's record is replaced
    _begin(config, study, units, parts, cut_key, root)
    for split in own:
        with _owning(root / f"fold_index={split.index}") as folder:
            cache = FeatureCache(folder / ".cache", study, overwrite=config.trainer.overwrite_data)
            for unit in (one for one in to_do if one.split is split):
                if mode == RunModes.TEST:
                    unit.rescore(source)
                elif not unit.is_done():
                    unit.run(cache)
    with FileLock(root / ".lock"):
        return _report(config, study, units, len(splits), root)


def _parts(config: Experiment, study: Study, source: Path) -> tuple[NDArray[np.int64], str]:
    """The saved ones, if they are of this table: another scikit-learn might cut it otherwise."""
    data = config.data
    seed = config.trainer.seed if data.split_seed is None else data.split_seed
    key = digest(study.key, seed, cut_settings(data))
    parts = cut(study, data, seed)
    if (saved := read_record(source / EXPERIMENT).get("folds", {})).get("key") == key:
        try:
            stored = pd.read_csv(source / _FOLDS, dtype=np.int64).to_numpy()[:, 1:]
        except (OSError, ValueError):
            stored = parts[:0]
        if digest(stored) == saved["parts"]:
            return stored, key
        log.warning("%s is missing or was changed, so the folds are cut anew.", source / _FOLDS)
    return parts, key


def _check_models(config: Experiment, study: Study, splits: Sequence[Split], trials: Sequence[Trial]) -> None:
    """Before anything trains."""
    names = metrics.CLASSIFICATION if study.classes else metrics.REGRESSION
    for split in splits:
        known = [
            f"{name}/val_{one}" for one in metrics.rows_by_regime(split.regimes[split.val]) for name in names
        ]
        check_choice("`trainer.monitor`", monitor_of(config.trainer, is_regression=not study.classes), known)
    warnings: dict[str, None] = {}
    for trial in trials:
        model, trainer, is_neural = trial.model, trial.trainer, isinstance(trial.model, ModelDL)
        if not (study.kinds or is_neural):
            raise InputError(f"The model `{model.label}` needs features, but `data.features` has none.")
        own = family(is_neural=is_neural).check(trial, study.classes, config.data.datamodule)
        if trainer.sample_m_per_class:
            if not study.classes:
                raise trainer.refuse(
                    "sample_m_per_class", "needs classes, but the task is a regression. Remove it."
                )
            if (trainer.samples_per_epoch or 0) < (least := trainer.m_per_class * len(study.classes)):
                raise trainer.refuse(
                    "samples_per_epoch", f"is below one round of all classes. Give {least} or more."
                )
            if model.use_class_weighted_loss:
                own.append("has class weights and sampling, which both favour rare classes. Turn one off")
        warnings |= dict.fromkeys(f"The model `{model.label}` {one}." for one in own)
    for warning in warnings:
        log.warning("%s", warning)


def _is_foreign(root: Path, patterns: Sequence[str]) -> bool:
    return any(any(root.glob(pattern)) for pattern in patterns)


def _begin(
    config: Experiment, study: Study, units: Sequence[Unit], parts: NDArray[np.int64], key: str, root: Path
) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        if not (before := read_record(root / EXPERIMENT)) and _is_foreign(root, (_FOLDS, *_RESULTS, "*.png")):
            raise InputError(
                f"`output_dir` {root} holds results that no experiment wrote. Choose another folder."
            )
        keys: dict[str, list[str]] = defaultdict(list)
        for unit in units:
            keys[unit.name].append(unit.key)
        is_same = before.get("data") == study.key and before["features"] == study.kinds
        earlier = before["models"] if is_same else {}
        record = {
            "config": config.plain() | {"data": config.data.plain()},
            "data": study.key,
            "task": study.task,
            "classes": study.classes,
            "features": study.kinds,
            "columns": list(study.table),
            "reading": study.reading,
            "folds": {"key": key, "parts": digest(parts)},
            "models": earlier | keys,
        }
        write_record(root / EXPERIMENT, record)
        cuts = {f"part_{at}": column for at, column in enumerate(parts.T)}
        write_csv(root / _FOLDS, pd.DataFrame({"row": study.table.index, **cuts}))


@contextmanager
def _owning(folder: Path) -> Iterator[Path]:
    """A lock for each fold, so that the jobs of a multirun can run side by side."""
    folder.mkdir(exist_ok=True)
    try:
        held = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise InputError(
            f"Another process is working in {folder}. Stop it, or choose another `output_dir`."
        ) from None
    with held:
        yield folder


def _report(config: Experiment, study: Study, units: Sequence[Unit], folds: int, root: Path) -> list[Row]:
    """Of all that is finished, whichever process did it."""
    seeds: dict[tuple[str, int], list[Unit]] = defaultdict(list)
    for unit in units:
        seeds[unit.name, unit.split.index].append(unit)
    finished: dict[str, dict[int, Any]] = {model.label: {} for model in config.models}
    curves: dict[str, list[Path]] = {one.label: [] for one in config.models if isinstance(one, ModelDL)}
    for (name, fold), own in seeds.items():
        if all(unit.is_done() for unit in own):
            finished[name][fold] = [
                read_predictions(unit.folder / PREDICTIONS, study.classes) for unit in own
            ]
            curves.get(name, []).append(own[0].folder / own[0].result()["chosen"])
    mode, groups = config.trainer.run_mode, study.table[config.data.groups]
    if mode == RunModes.FAST_DEV_RUN:
        only = {name: {0: next(iter(by_fold.values()))} for name, by_fold in finished.items()}
        return results_of(only, 1, groups, None)
    rows = results_of(finished, folds, groups, None if mode == RunModes.DEBUG else config.baseline)
    lines = ",\n".join(json.dumps(row, allow_nan=False) for row in rows)
    write_whole(root / _RESULTS[0], f"[\n{lines}\n]\n")
    write_whole(root / _RESULTS[1], as_markdown(rows))
    draw_plots(root, finished, study.classes, curves)
    return rows
