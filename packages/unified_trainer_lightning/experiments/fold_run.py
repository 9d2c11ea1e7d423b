"""One model with one seed on one fold: its trials, the choice among them, and its predictions."""

import importlib
import logging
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
from unified_trainer_lightning.experiments import features
from unified_trainer_lightning.experiments.base_config import to_json
from unified_trainer_lightning.experiments.choosing import monitor_of
from unified_trainer_lightning.experiments.config import ExperimentConfig
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.features import FeatureCache, Matrix, features_of, saved_features
from unified_trainer_lightning.experiments.folds import Split
from unified_trainer_lightning.experiments.logs import Logs, epoch_rows
from unified_trainer_lightning.experiments.metrics import best_of, named_metrics, rows_by_regime
from unified_trainer_lightning.experiments.model_config import ModelDL
from unified_trainer_lightning.experiments.own_metrics import OwnMetric
from unified_trainer_lightning.experiments.predictions import (
    PREDICTIONS,
    Predicted,
    held_out_columns,
    with_columns,
    write_csv,
)
from unified_trainer_lightning.experiments.scores import Scores
from unified_trainer_lightning.experiments.search import Trial
from unified_trainer_lightning.experiments.stored import (
    RESULT,
    TRIAL,
    digest,
    read_record,
    unit_folder,
    write_record,
)
from unified_trainer_lightning.experiments.study import Rows, Study
from unified_trainer_lightning.experiments.task import Part, Predictor, Task

log = logging.getLogger("unified_trainer.experiments")

_MODELS_VERSION = 2
"""Raised whenever the same settings give another model, so that no earlier trial passes as current."""


def family(*, is_neural: bool) -> Any:
    """Return the module with `check`, `code_of`, `outputs_of`, `fit` and `load`.

    Lightning takes seconds to import, so that waits until it is needed.
    """
    return importlib.import_module(f"{__package__}.{'neural.fitting' if is_neural else 'classical'}")


@dataclass(frozen=True)
class _Trained:
    folder: Path
    record: Mapping[str, Any]
    in_memory: tuple[Predictor, Matrix] | None = None

    def scores(self, study: Study, rows: Rows) -> Scores:
        table = study.table.iloc[rows]
        if self.in_memory:
            return self.in_memory[0](Part(self.in_memory[1][rows], study.y[rows], table))
        # Its config names the same code, which has been imported already.
        load = family(is_neural=self.record["is_neural"]).load
        predictor = load(self.folder, self.record, study.classes, trust_code=self.record["trust_code"])
        return predictor(Part(features_of(table, saved_features(self.folder)), study.y[rows], table))


@dataclass(frozen=True)
class FoldRun:
    config: ExperimentConfig
    study: Study
    split: Split
    trials: Sequence[Trial]
    root: Path
    monitor: str
    """The key of the metric that chooses. It is not the config's if the model cannot give that."""
    own_metrics: Sequence[OwnMetric]
    monitor_code: str
    """A digest of the monitor's code, if that is the user's."""

    @property
    def name(self) -> str:
        return self.trials[0].model.label

    @property
    def seed(self) -> int:
        return self.trials[0].trainer.seed

    @property
    def folder(self) -> Path:
        return unit_folder(self.root, self.split.index, self.name, self.seed)

    @cached_property
    def key(self) -> str:
        """Return a key that differs where the predictions could: one part for the settings, one for the code.

        `run_mode: test` scores the saved models of these settings, whatever code has trained them.
        """
        if self.config.trainer.run_mode == RunModes.TEST:
            folder = unit_folder(self.config.eval_path or self.root, self.split.index, self.name, self.seed)
            if (saved := read_record(folder / RESULT).get("key", "")).startswith(self._settings_key):
                return saved
        return self.current_key

    @cached_property
    def current_key(self) -> str:
        return f"{self._settings_key}-{digest(list(map(self._code_of, self.trials)), self.monitor_code)[:8]}"

    @cached_property
    def _settings_key(self) -> str:
        """Return the whole key as format 1 had it."""
        trials = [self._key_of(trial) for trial in self.trials]
        monitor = monitor_of(self.config.trainer, is_regression=not self.study.classes)
        data, records = self.config.data, self.study.table.index.to_numpy("<i8")
        return digest(trials, monitor, self.config.refit, data.id, data.groups, records)

    def result(self, root: Path | None = None) -> dict[str, Any]:
        """Empty unless it has been finished, with these settings."""
        folder = unit_folder(root or self.root, self.split.index, self.name, self.seed)
        record = read_record(folder / RESULT)
        return record if record.get("key") == self.key else {}

    def is_done(self) -> bool:
        """Return whether its predictions are current. Format 1 had one-hot scores for an SVM."""
        return self.result().get("format_version", 1) > 1 and (self.folder / PREDICTIONS).exists()

    def run(self, cache: FeatureCache) -> None:
        if not self.result():
            (self.folder / RESULT).unlink(missing_ok=True)
        best, chosen = best_of(self.monitor, self.own_metrics), None
        for number, trial in enumerate(self.trials):
            trained = self._train(trial, cache)
            value = self._monitored(trained)
            best = best.after(number, {self.monitor: value})
            # A lone estimator needs no choice, but a neural model's best epoch is one.
            is_alone = len(self.trials) == 1 and not trained.record["is_neural"]
            chosen = trained if best.improved or is_alone else chosen
            if trial.point:
                log.info(
                    "%s, %s: %s is %s.", self._title(), to_json(trial.point), self.monitor, _shown(value)
                )
        if chosen is None:
            raise RunError(
                f"{self._title()}: `{self.monitor}` is never a finite number, so no model can be chosen. "
                "Lower `trainer.learning_rate`, or monitor a metric that this fold's rows define."
            )
        trial = self.trials[best.step or 0]
        self._finish(chosen, self._train(trial, cache, chosen) if self.config.refit else chosen, trial)
        log.info("%s: %s is %s.", self._title(), self.monitor, _shown(best.value))

    def check_saved(self, source: Path) -> None:
        if not self.result(source):
            folder = unit_folder(source, self.split.index, self.name, self.seed)
            raise InputError(
                f"`trainer.run_mode` is test, but {folder} holds no finished model of this data and these "
                "settings. Train it first, or check `eval_path`. `unified-trainer predict` scores other rows."
            )

    def rescore(self, source: Path) -> None:
        """With the models that were saved under `source`."""
        folder, result = unit_folder(source, self.split.index, self.name, self.seed), self.result(source)
        chosen, final = (
            _Trained(folder / result[name], self._read(folder / result[name])) for name in ("chosen", "final")
        )
        trial = next(one for one in self.trials if self._key_of(one) in result["chosen"])
        self._finish(chosen, final, trial)

    def _monitored(self, trained: _Trained) -> float:
        """Return a trial's value of the monitor. An estimator may be older than the monitor's code."""
        name, val = self.monitor.partition("/")[0], self.split.val
        own = [metric for metric in self.own_metrics if metric.name == name]
        metrics = trained.record["metrics"]
        if own and not (trained.record["is_neural"] or trained.in_memory):
            regimes = rows_by_regime(self.split.regimes[val])
            metrics = named_metrics("val", self.study.y[val], trained.scores(self.study, val), regimes, own)
        return math.nan if metrics.get(self.monitor) is None else metrics[self.monitor]

    def _key_of(self, trial: Trial) -> str:
        datamodule = self.config.data.datamodule if isinstance(trial.model, ModelDL) else None
        return digest(self.study.key, self.study.kinds, self.split.key, trial.key, datamodule)

    def _code_of(self, trial: Trial) -> str:
        """Return a digest of what trains it. A neural model's monitor picks its epoch, and so counts."""
        monitor = self.monitor_code if isinstance(trial.model, ModelDL) else ""
        is_debug = self.config.trainer.run_mode == RunModes.DEBUG
        return digest(_MODELS_VERSION, features.VERSION, trial.code, monitor, is_debug)[:8]

    def _title(self) -> str:
        return f"Fold {self.split.index}, {self.name}" + f", seed {self.seed}" * (len(self.config.seeds) > 1)

    def _read(self, folder: Path) -> dict[str, Any]:
        """A model that the config names by its class may be opened with that code.

        The keys have compared the code already, so `load` need not.
        """
        model = self.trials[0].model
        trusts = isinstance(model, ModelDL) or "." in model.type or model.type == "pipeline"
        return (record := read_record(folder / TRIAL)) and record | {"trust_code": trusts, "code": None}

    def _logs(self, trial: Trial) -> Logs:
        own = {"model": trial.model.plain(), "trainer": trial.trainer.plain(), "fold_index": self.split.index}
        return Logs(self.config.loggers, trial.trainer, self.root, {"data": self.config.data.plain(), **own})

    def _train(self, trial: Trial, cache: FeatureCache, follows: _Trained | None = None) -> _Trained:
        """A refit `follows` the chosen model, on the validation rows too."""
        study, train, val = self.study, self.split.train, self.split.val
        if follows:
            train, val = np.union1d(train, val), val[:0]
        folder = (
            self.folder / f"{'refit' if follows else 'trial'}-{self._key_of(trial)}-{self._code_of(trial)}"
        )
        if record := self._read(folder):
            return _Trained(folder, record)
        folder.mkdir(parents=True, exist_ok=True)
        whole = Part(cache.get(train, trial.model, folder), study.y, study.table)
        task = Task(
            trial=trial,
            folder=folder,
            train=whole.only(train),
            val=whole.only(val),
            regimes=rows_by_regime(self.split.regimes[val]),
            classes=study.classes,
            monitor=self.monitor,
            own_metrics=self.own_metrics,
            logs=self._logs(trial),
            datamodule=self.config.data.datamodule,
            history=epoch_rows(follows.folder)[: follows.record.get("epochs")] if follows else (),
        )
        is_neural = isinstance(trial.model, ModelDL)
        predictor, metrics, more = family(is_neural=is_neural).fit(task)
        record = {"is_neural": is_neural, "point": to_json(trial.point), "metrics": finite_or_null(metrics)}
        record |= {"model": trial.model.plain(), "trainer": trial.trainer.plain(), "code": trial.code, **more}
        write_record(folder / TRIAL, record)
        return _Trained(folder, record, (predictor, whole.x))

    def _finish(self, chosen: _Trained, final: _Trained, trial: Trial) -> None:
        """The test rows meet only the final model, and only here."""
        study, data, frames, metrics = self.study, self.config.data, [], dict[str, float]()
        for name, rows, trained in (("val", self.split.val, chosen), ("test", self.split.test, final)):
            scores = trained.scores(study, rows)
            if scores.rows < len(rows):  # A trial run sees only some batches.
                assert self.config.trainer.run_mode in (RunModes.DEBUG, RunModes.FAST_DEV_RUN)
                rows = rows[: scores.rows]
            if not scores.is_finite():
                raise RunError(
                    f"{self._title()}: some {name} scores are not finite. Check the features' range."
                )
            y, regimes = study.y[rows], self.split.regimes[rows]
            predicted = Predicted(study.table.index.to_numpy()[rows], y, scores, regimes)
            own = held_out_columns(predicted, study.classes, name, self.split.index, self.seed)
            frames.append(with_columns(own, study.table.iloc[rows], [data.id, *data.groups]))
            metrics |= named_metrics(name, y, scores, rows_by_regime(regimes), self.own_metrics)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_csv(self.folder / PREDICTIONS, pd.concat(frames))
        with self._logs(trial).open(self.folder) as logger:
            logger.log({"step": 0, **metrics})
        names = {"chosen": chosen.folder.name, "final": final.folder.name}
        write_record(self.folder / RESULT, {"key": self.key, **names, "point": to_json(trial.point)})


def _shown(value: float | None) -> str:
    return "undefined" if value is None or math.isnan(value) else f"{value:.4g}"
