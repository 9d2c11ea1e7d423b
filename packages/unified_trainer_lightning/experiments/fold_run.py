"""One model with one seed on one fold: its trials, the choice among them, and its predictions."""

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unified_trainer.loggers.base import finite_or_null
from unified_trainer.utils.errors import InputError, RunError
from unified_trainer_lightning.experiments import Indices, features, log, stored
from unified_trainer_lightning.experiments.base_config import to_json
from unified_trainer_lightning.experiments.config import ExperimentConfig
from unified_trainer_lightning.experiments.dataset import TabularData
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.folds import FoldIndices
from unified_trainer_lightning.experiments.metrics import named_metrics
from unified_trainer_lightning.experiments.monitor import MetricSelection, initial_best
from unified_trainer_lightning.experiments.predictions import Predictions, Scores, write_csv
from unified_trainer_lightning.experiments.search import Trial
from unified_trainer_lightning.experiments.stored import PREDICTIONS, RESULT, TRIAL, digest
from unified_trainer_lightning.experiments.trial import FitInputs, Logs, Predictor, Subset, epoch_rows

_MODELS_VERSION = 2
"""Raised whenever the same settings give another model, so that no earlier trial passes as current."""


def fitting_module(is_neural: bool) -> Any:
    """Return the module that has `check`, `user_code`, `output_kinds`, `fit` and `load` for a kind of model.

    Lightning takes seconds to import, so that waits until it is needed.
    """
    return importlib.import_module(f"{__package__}.{'neural.fitting' if is_neural else 'classical'}")


@dataclass(frozen=True)
class _FittedModel:
    """A finished trial or refit."""

    folder: Path
    record: Mapping[str, Any]
    in_memory: tuple[Predictor, features.Matrix] | None = None
    """The predictor and the features of all rows, if this process has just fitted them."""

    def scores(self, dataset: TabularData, rows: Indices) -> Scores:
        table = dataset.table.iloc[rows]
        if self.in_memory:
            predictor, x = self.in_memory
            return predictor(Subset(x[rows], dataset.y[rows], table))
        # Its config names the same code, which has been imported already.
        load = fitting_module(self.record["is_neural"]).load
        predictor = load(self.folder, self.record, len(dataset.classes), trust_code=self.record["trust_code"])
        x = features.transform_features(table, features.load_features(self.folder))
        return predictor(Subset(x, dataset.y[rows], table))


@dataclass(frozen=True)
class FoldRun:
    """The work in one folder `fold_index=F/MODEL/seed=S`. It skips whatever is stored under the same key."""

    config: ExperimentConfig
    dataset: TabularData
    fold: FoldIndices
    trials: Sequence[Trial]
    root: Path
    monitor: str
    """The metric that selects a trial. It differs from the config's if the model cannot give that."""
    metrics: MetricSelection

    @property
    def name(self) -> str:
        return self.trials[0].model.label

    @property
    def seed(self) -> int:
        return self.trials[0].trainer.seed

    @property
    def folder(self) -> Path:
        return self.root / f"fold_index={self.fold.index}" / self.name / f"seed={self.seed}"

    @property
    def _saved_folder(self) -> Path:
        """The folder of the models that `run_mode: test` scores."""
        return (self.config.eval_path or self.root) / self.folder.relative_to(self.root)

    @cached_property
    def key(self) -> str:
        """A key that differs wherever the predictions could: a digest of the settings, and one of the code.

        `run_mode: test` scores the saved models of these settings, whatever code has trained them.
        """
        if self.config.trainer.run_mode == RunModes.TEST:
            saved = stored.read_record(self._saved_folder / RESULT).get("key", "")
            if saved.startswith(self._settings_key):
                return saved
        return self.current_key

    @cached_property
    def current_key(self) -> str:
        code_keys = list(map(self._code_key, self.trials))
        return f"{self._settings_key}-{digest(code_keys, self.metrics.monitor_code)[:8]}"

    @cached_property
    def _settings_key(self) -> str:
        """The digest of the settings, which was the entire key in format 1."""
        trials = [self._trial_key(trial) for trial in self.trials]
        data, records = self.config.data, self.dataset.table.index.to_numpy("<i8")
        return digest(trials, self.metrics.monitor, self.config.refit, data.id, data.groups, records)

    def result(self, folder: Path | None = None) -> dict[str, Any]:
        """Return the stored result, which is empty unless it was finished with these settings."""
        record = stored.read_record((folder or self.folder) / RESULT)
        return record if record.get("key") == self.key else {}

    def is_done(self) -> bool:
        """Return whether its predictions are current. Format 1 had one-hot scores for an SVM."""
        return self.result().get("format_version", 1) > 1 and (self.folder / PREDICTIONS).exists()

    def run(self) -> None:
        """Fit each trial, choose the best, refit it if asked to, and write its predictions."""
        if not self.result():
            (self.folder / RESULT).unlink(missing_ok=True)
        best = initial_best(self.monitor, self.metrics.custom)
        chosen = None
        for number, trial in enumerate(self.trials):
            fitted = self._train(trial)
            value = self._monitor_value(fitted)
            best = best.after(number, {self.monitor: value})
            # A lone estimator needs no choice, but a neural model's best epoch is one.
            if best.improved or (len(self.trials) == 1 and not trial.is_neural):
                chosen = fitted
            if trial.point:
                log.info("%s, %s: %s.", self._title(), to_json(trial.point), self._describe(value))
        if chosen is None:
            raise RunError(
                f"{self._title()}: `{self.monitor}` is never a finite number, so no model can be chosen. "
                "Lower `trainer.learning_rate`, or monitor a metric that this fold's rows define."
            )
        trial = self.trials[best.step or 0]
        final = self._train(trial, refit_of=chosen) if self.config.refit else chosen
        self._finish(chosen, final, trial)
        log.info("%s: %s.", self._title(), self._describe(best.value))

    def check_saved(self) -> None:
        folder = self._saved_folder
        if not self.result(folder):
            raise InputError(
                f"`trainer.run_mode` is test, but {folder} holds no finished model of this data and these "
                "settings. Train it first, or check `eval_path`. `unified-trainer predict` scores other rows."
            )

    def rescore(self) -> None:
        """Write the predictions of the saved models."""
        result = self.result(self._saved_folder)
        folders = (self._saved_folder / result[name] for name in ("chosen", "final"))
        chosen, final = (_FittedModel(folder, self._read_trial(folder)) for folder in folders)
        trial = next(trial for trial in self.trials if self._trial_key(trial) in result["chosen"])
        self._finish(chosen, final, trial)

    def _monitor_value(self, fitted: _FittedModel) -> float:
        """Return a trial's value of the monitor. An estimator may be older than the monitor's code."""
        name, val = self.monitor.partition("/")[0], self.fold.val
        custom = [metric for metric in self.metrics.custom if metric.name == name]
        metrics = fitted.record["metrics"]
        if custom and not (fitted.record["is_neural"] or fitted.in_memory):
            scores = fitted.scores(self.dataset, val)
            metrics = named_metrics("val", self.dataset.y[val], scores, self.fold.regimes[val], custom)
        return math.nan if metrics.get(self.monitor) is None else metrics[self.monitor]

    def _trial_key(self, trial: Trial) -> str:
        datamodule = self.config.data.datamodule if trial.is_neural else None
        return digest(self.dataset.key, self.dataset.kinds, self.fold.key, trial.key, datamodule)

    def _code_key(self, trial: Trial) -> str:
        """Return a digest of what trains a trial. A neural model's monitor picks its epoch, and so counts."""
        monitor = self.metrics.monitor_code if trial.is_neural else ""
        is_debug = self.config.trainer.run_mode == RunModes.DEBUG
        return digest(_MODELS_VERSION, features.VERSION, trial.code, monitor, is_debug)[:8]

    def _title(self) -> str:
        title = f"Fold {self.fold.index}, {self.name}"
        return f"{title}, seed {self.seed}" if len(self.config.seeds) > 1 else title

    def _describe(self, value: float | None) -> str:
        shown = "undefined" if value is None or math.isnan(value) else f"{value:.4g}"
        return f"{self.monitor} is {shown}"

    def _read_trial(self, folder: Path) -> dict[str, Any]:
        """Return a trial's stored record, or an empty one.

        A model that the config names by its class may be opened with that code. The keys have compared the
        code already, so `load` need not.
        """
        if not (record := stored.read_record(folder / TRIAL)):
            return {}
        trial = self.trials[0]
        names_code = trial.is_neural or "." in trial.model.type or trial.model.type == "pipeline"
        return record | {"trust_code": names_code, "code": None}

    def _logs(self, trial: Trial) -> Logs:
        settings = {"data": self.config.data.to_dict(), **trial.settings(), "fold_index": self.fold.index}
        return Logs(self.config.loggers, trial.trainer, self.root, settings)

    def _train(self, trial: Trial, refit_of: _FittedModel | None = None) -> _FittedModel:
        """Fit a trial, unless it is stored. A refit of the chosen one trains on the validation rows too."""
        train, val = self.fold.train, self.fold.val
        if refit_of:
            train, val = np.union1d(train, val), val[:0]
        prefix = "refit" if refit_of else "trial"
        folder = self.folder / f"{prefix}-{self._trial_key(trial)}-{self._code_key(trial)}"
        if record := self._read_trial(folder):
            return _FittedModel(folder, record)
        folder.mkdir(parents=True, exist_ok=True)
        x = features.cached_features(self.folder.parents[1], self.dataset, train, trial.model, folder)
        all_rows = Subset(x, self.dataset.y, self.dataset.table)
        inputs = FitInputs(
            trial=trial,
            folder=folder,
            train=all_rows.take(train),
            val=all_rows.take(val),
            regimes=self.fold.regimes[val],
            classes=len(self.dataset.classes),
            monitor=self.monitor,
            custom_metrics=self.metrics.custom,
            logs=self._logs(trial),
            datamodule=self.config.data.datamodule,
            history=epoch_rows(refit_of.folder)[: refit_of.record.get("epochs")] if refit_of else (),
        )
        predictor, metrics, details = fitting_module(trial.is_neural).fit(inputs)
        record = {"is_neural": trial.is_neural, "point": to_json(trial.point)}
        record |= {"metrics": finite_or_null(metrics), **trial.settings(), "code": trial.code, **details}
        stored.write_record(folder / TRIAL, record)
        return _FittedModel(folder, record, (predictor, x))

    def _finish(self, chosen: _FittedModel, final: _FittedModel, trial: Trial) -> None:
        """Write the predictions and the result. Only the final model sees the test rows, and only here."""
        dataset, data = self.dataset, self.config.data
        frames = []
        metrics: dict[str, float] = {}
        for split, rows, fitted in (("val", self.fold.val, chosen), ("test", self.fold.test, final)):
            scores = fitted.scores(dataset, rows)
            if scores.rows < len(rows):  # A debug run sees only some batches.
                assert self.config.trainer.run_mode in (RunModes.DEBUG, RunModes.FAST_DEV_RUN)
                rows = rows[: scores.rows]
            if not scores.is_finite():
                fix = "Check the features' range."
                raise RunError(f"{self._title()}: some {split} scores are not finite. {fix}")
            y, regimes = dataset.y[rows], self.fold.regimes[rows]
            predictions = Predictions(dataset.table.index.to_numpy()[rows], y, scores, regimes)
            frames.append(predictions.to_frame(dataset, data.id, split, self.fold.index, self.seed))
            metrics |= named_metrics(split, y, scores, regimes, self.metrics.custom)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_csv(self.folder / PREDICTIONS, pd.concat(frames))
        self._logs(trial).write_metrics(self.folder, metrics)
        names = {"chosen": chosen.folder.name, "final": final.folder.name}
        stored.write_record(self.folder / RESULT, {"key": self.key, **names, "point": to_json(trial.point)})
