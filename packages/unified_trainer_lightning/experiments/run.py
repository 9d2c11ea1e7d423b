"""Runs an experiment, or what is left of it."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from unified_trainer.utils.errors import InputError, write_failure
from unified_trainer_lightning.experiments import log
from unified_trainer_lightning.experiments.config import ExperimentConfig, load_experiment
from unified_trainer_lightning.experiments.dataset import TabularData, read_dataset
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.features import CACHE
from unified_trainer_lightning.experiments.fingerprint import Fingerprints
from unified_trainer_lightning.experiments.fold_run import FoldRun, fitting_module
from unified_trainer_lightning.experiments.folds import FoldIndices, build_folds, check_fold, find_fold_ids
from unified_trainer_lightning.experiments.monitor import MetricSelection
from unified_trainer_lightning.experiments.search import Trial, build_trials
from unified_trainer_lightning.experiments.stored import debug_folder, digest, lock_fold, prepare_folder
from unified_trainer_lightning.experiments.summary import ExperimentResult, write_summary


def run_experiment(
    config: str | os.PathLike[str] | Mapping[str, Any], *overrides: str, table: pd.DataFrame | None = None
) -> ExperimentResult:
    """Run a config file, a mapping, or what Hydra has composed. Finished folds and trials are skipped.

    The frame `table` replaces `data.path`.
    Raises `InputError` for a bad config or table, and `Interrupted` after saving a neural model on a signal.
    """
    experiment = load_experiment(config, *overrides)
    dataset = read_dataset(experiment.data, table)
    mode, root = experiment.trainer.run_mode, experiment.output_dir
    fingerprints = Fingerprints()
    if mode == RunModes.FAST_DEV_RUN:
        with tempfile.TemporaryDirectory() as scratch, fingerprints.running():
            return replace(_run(experiment, dataset, Path(scratch), fingerprints), output_dir=None)
    output = debug_folder(root) if mode == RunModes.DEBUG else nullcontext(root)
    try:
        with output as folder, fingerprints.running():
            return _run(experiment, dataset, folder, fingerprints)
    except OSError as error:
        if error.errno is None or (error.filename and not Path(error.filename).is_relative_to(root)):
            raise
        raise write_failure(root, error) from error


def _run(config: ExperimentConfig, dataset: TabularData, root: Path, code: Fingerprints) -> ExperimentResult:
    source = config.eval_path or root
    only_tests = config.trainer.run_mode == RunModes.TEST
    fold_ids, folds_key = find_fold_ids(dataset, config.data, config.trainer.seed, source)
    folds = build_folds(dataset, config.data, fold_ids, refit=config.refit)
    runs = _plan_runs(config, dataset, folds, code, root)
    selected = [fold.index for fold in _select_folds(config, folds)]
    to_do = [run for run in runs if run.fold.index in selected]
    if only_tests:
        if source != root and any(root.glob("fold_index=*/*/seed=*/trial-*")):
            fix = "For `eval_path`'s scores, name another."
            raise InputError(f"`output_dir` {root} holds models of its own. {fix}")
        for run in to_do:
            run.check_saved()  # Before the folder's record is replaced
    elif done := sum(run.is_done() for run in to_do):
        log.info("%d of %d fits are finished already, and are skipped.", done, len(to_do))
    record = _record(config, dataset, runs) | {"folds": {"key": folds_key, "parts": digest(fold_ids)}}
    columns = {f"part_{index}": column for index, column in enumerate(fold_ids.T)}
    prepare_folder(root, record, pd.DataFrame({"row": dataset.table.index, **columns}))
    for index in selected:
        folder = root / f"fold_index={index}"
        with lock_fold(folder):
            if config.trainer.overwrite_data:
                shutil.rmtree(folder / CACHE, ignore_errors=True)
            for run in (run for run in to_do if run.fold.index == index):
                if only_tests:
                    run.rescore()
                elif not run.is_done():
                    run.run()
    with FileLock(root / ".lock"):
        return write_summary(config, dataset, runs, len(folds), root)


def _select_folds(config: ExperimentConfig, folds: list[FoldIndices]) -> list[FoldIndices]:
    """Return the folds that this process runs."""
    index = config.data.fold_index
    if index is None:
        return folds[:1] if config.trainer.run_mode == RunModes.FAST_DEV_RUN else folds
    if index >= len(folds):
        raise config.data.refuse("fold_index", f"is {index}, but the folds are 0 to {len(folds) - 1}.")
    return [folds[index]]


def _plan_runs(
    config: ExperimentConfig, dataset: TabularData, folds: list[FoldIndices], code: Fingerprints, root: Path
) -> list[FoldRun]:
    """Return a run for each fold, model and seed, after checking all that can be known before training."""

    def with_code(trial: Trial) -> Trial:
        objects = fitting_module(trial.is_neural).user_code(trial, config.data.datamodule)
        return replace(trial, code=list(map(code.digest, objects)))

    selected = _select_folds(config, folds)
    for fold in selected:
        check_fold(dataset, config.data, fold)
    # The digests come first, since the checks call the user's code, which may change its own state.
    searches = [
        [list(map(with_code, build_trials(model, config.trainer, seed))) for seed in config.seeds]
        for model in config.models
    ]
    metrics = MetricSelection(config, dataset, code)
    _check_models(config, dataset, [trial for by_seed in searches for trial in by_seed[0]])
    metrics.check(selected)
    classes = len(dataset.classes)
    runs = []
    for model, by_seed in zip(config.models, searches, strict=True):
        outputs = [fitting_module(trial.is_neural).output_kinds(trial, classes) for trial in by_seed[0]]
        monitor = metrics.monitor_for_model(model.label, outputs)
        for trials, fold in itertools.product(by_seed, folds):
            runs.append(FoldRun(config, dataset, fold, trials, root, monitor, metrics))
    return runs


def _check_models(config: ExperimentConfig, dataset: TabularData, trials: Sequence[Trial]) -> None:
    """Refuse a model that cannot train, and log each distinct warning about the others."""
    warnings = []
    for trial in trials:
        model, trainer = trial.model, trial.trainer
        if not (dataset.kinds or trial.is_neural):
            raise InputError(f"The model `{model.label}` needs features, but `data.features` has none.")
        problems = fitting_module(trial.is_neural).check(trial, len(dataset.classes), config.data.datamodule)
        if trainer.sample_m_per_class:
            trainer.check_sampling(len(dataset.classes))
            if model.use_class_weighted_loss:
                problems += ["has class weights and sampling, which both favour rare classes. Turn one off"]
        warnings += [f"The model `{model.label}` {problem}." for problem in problems]
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)


def _record(config: ExperimentConfig, dataset: TabularData, runs: Sequence[FoldRun]) -> dict[str, Any]:
    """Return the content of `experiment.json`, except for the folds."""
    keys = {model.label: [run.key for run in runs if run.name == model.label] for model in config.models}
    return {
        "config": config.to_dict() | {"data": config.data.to_dict()},
        "data": dataset.key,
        "task": dataset.task,
        "classes": dataset.classes,
        "features": dataset.kinds,
        "columns": list(dataset.table),
        "reading": dataset.reading,
        "models": keys,
    }
