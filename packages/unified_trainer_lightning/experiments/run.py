"""Runs an experiment, or what is left of it."""

import itertools
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock
from numpy.typing import NDArray

from unified_trainer.utils.errors import InputError, write_failure
from unified_trainer_lightning.experiments.choosing import (
    check_metrics,
    check_monitor,
    monitor_for,
    monitor_of,
    own_metrics_of,
)
from unified_trainer_lightning.experiments.config import ExperimentConfig, load_experiment
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.features import FeatureCache
from unified_trainer_lightning.experiments.fingerprint import Fingerprints
from unified_trainer_lightning.experiments.fold_run import FoldRun, family
from unified_trainer_lightning.experiments.folder import FOLDS, begin, debug_folder, holds_any, owning
from unified_trainer_lightning.experiments.folds import Split, check_split, cut, cut_settings, splits_of
from unified_trainer_lightning.experiments.model_config import ModelDL
from unified_trainer_lightning.experiments.search import Trial, trials_of
from unified_trainer_lightning.experiments.stored import EXPERIMENT, digest, read_record
from unified_trainer_lightning.experiments.study import Study, open_study
from unified_trainer_lightning.experiments.summary import ExperimentResult, report

log = logging.getLogger("unified_trainer.experiments")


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
    code = Fingerprints()
    if mode == RunModes.FAST_DEV_RUN:
        with tempfile.TemporaryDirectory() as scratch, code.running():
            return replace(_run(experiment, study, Path(scratch), code), output_dir=None)
    try:
        with debug_folder(root) if mode == RunModes.DEBUG else nullcontext(root) as folder, code.running():
            return _run(experiment, study, folder, code)
    except OSError as error:
        if error.errno is None or (error.filename and not Path(error.filename).is_relative_to(root)):
            raise
        raise write_failure(root, error) from error


def _run(config: ExperimentConfig, study: Study, root: Path, code: Fingerprints) -> ExperimentResult:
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
    units = _units(config, study, splits, own, code, root)
    to_do = [unit for unit in units if any(unit.split is one for one in own)]
    if done := [unit for unit in to_do if mode != RunModes.TEST and unit.is_done()]:
        log.info("%d of %d fits are finished already, and are skipped.", len(done), len(to_do))
    if mode == RunModes.TEST and source != root and holds_any(root, ("fold_index=*/*/seed=*/trial-*",)):
        raise InputError(
            f"`output_dir` {root} holds models of its own. For `eval_path`'s scores, name another."
        )
    for unit in to_do if mode == RunModes.TEST else ():
        unit.check_saved(source)  # Before the folder's record is replaced
    cuts = {f"part_{at}": column for at, column in enumerate(parts.T)}
    record = _record(config, study, units) | {"folds": {"key": cut_key, "parts": digest(parts)}}
    begin(root, record, pd.DataFrame({"row": study.table.index, **cuts}))
    for split in own:
        with owning(root / f"fold_index={split.index}") as folder:
            cache = FeatureCache(folder / ".cache", study, overwrite=config.trainer.overwrite_data)
            for unit in (unit for unit in to_do if unit.split is split):
                if mode == RunModes.TEST:
                    unit.rescore(source)
                elif not unit.is_done():
                    unit.run(cache)
    with FileLock(root / ".lock"):
        return report(config, study, units, len(splits), root)


def _units(
    config: ExperimentConfig,
    study: Study,
    splits: Sequence[Split],
    own: Sequence[Split],
    code: Fingerprints,
    root: Path,
) -> list[FoldRun]:
    """Return a unit for each fold, model and seed, after checking all that can be known before training."""

    def with_code(trial: Trial) -> Trial:
        named = family(is_neural=isinstance(trial.model, ModelDL)).code_of(trial, config.data.datamodule)
        return replace(trial, code=list(map(code.of, named)))

    # The digests come first, since the checks call the user's code, which may change its own state.
    searches = [
        [list(map(with_code, trials_of(model, config.trainer, seed))) for seed in config.seeds]
        for model in config.models
    ]
    metrics = own_metrics_of(config, study)
    monitor = monitor_of(config.trainer, is_regression=not study.classes)
    monitor_code = "".join(
        code.of(metric.function) for metric in metrics if monitor.startswith(f"{metric.name}/")
    )
    _check_models(config, study, [trial for seeds in searches for trial in seeds[0]])
    check_metrics(metrics, study)
    check_monitor(monitor, study, own, metrics)
    units = []
    for model, seeds in zip(config.models, searches, strict=True):
        kind = family(is_neural=isinstance(model, ModelDL))
        outputs = [kind.outputs_of(trial, study.classes) for trial in seeds[0]]
        chooses = monitor_for(model.label, outputs, config.trainer, study, metrics)
        for trials, split in itertools.product(seeds, splits):
            units.append(FoldRun(config, study, split, trials, root, chooses, metrics, monitor_code))
    return units


def _parts(config: ExperimentConfig, study: Study, source: Path) -> tuple[NDArray[np.int64], str]:
    """The saved ones, if they are of this table: another scikit-learn might cut it otherwise."""
    data = config.data
    seed = config.trainer.seed if data.split_seed is None else data.split_seed
    key = digest(study.key, seed, cut_settings(data))
    parts = cut(study, data, seed)
    if (saved := read_record(source / EXPERIMENT).get("folds", {})).get("key") == key:
        try:
            stored = pd.read_csv(source / FOLDS, dtype=np.int64).to_numpy()[:, 1:]
        except (OSError, ValueError):
            stored = parts[:0]
        if digest(stored) == saved["parts"]:
            return stored, key
        log.warning("%s is missing or was changed, so the folds are cut anew.", source / FOLDS)
    return parts, key


def _check_models(config: ExperimentConfig, study: Study, trials: Sequence[Trial]) -> None:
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


def _record(config: ExperimentConfig, study: Study, units: Sequence[FoldRun]) -> dict[str, Any]:
    """Return `experiment.json`, but for the folds."""
    keys: dict[str, list[str]] = defaultdict(list)
    for unit in units:
        keys[unit.name].append(unit.key)
    return {
        "config": config.plain() | {"data": config.data.plain()},
        "data": study.key,
        "task": study.task,
        "classes": study.classes,
        "features": study.kinds,
        "columns": list(study.table),
        "reading": study.reading,
        "models": keys,
    }
