"""What passes between an experiment and the fit of one trial: its rows, its loggers and its result."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.data.order import shuffled_rows
from unified_trainer.loggers.base import Logger, Row, numbers
from unified_trainer.loggers.factory import open_loggers
from unified_trainer.loggers.files import METRICS, read_rows
from unified_trainer.utils.seeds import derive_seed
from unified_trainer_lightning.experiments import Floats, Indices
from unified_trainer_lightning.experiments.custom_metrics import CustomMetric
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.features import Matrix
from unified_trainer_lightning.experiments.metrics import named_metrics
from unified_trainer_lightning.experiments.predictions import Scores
from unified_trainer_lightning.experiments.search import Trial
from unified_trainer_lightning.experiments.sections import BaseTrainer


@dataclass(frozen=True)
class Subset:
    """Some rows of the table."""

    x: Matrix
    """The features, as [rows, features]."""
    y: NDArray[Any]
    """Each row's class, counted from 0, or its quantity. Zeros for new rows."""
    table: pd.DataFrame
    """The rows as the table has them."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> "Subset":
        return Subset(self.x[rows], self.y[rows], self.table.iloc[rows])

    def class_weights(self, classes: int) -> Floats:
        """Return the inverse of each class's frequency."""
        return len(self) / np.bincount(self.y, minlength=classes)

    def epoch_order(self, trainer: BaseTrainer, epoch: int) -> Indices:
        """Return all rows, shuffled by the seed and the epoch alone.

        Sampling takes rounds of m rows of each class instead, so that rare ones repeat.
        """
        if not trainer.sample_m_per_class:
            return shuffled_rows(np.arange(len(self)), len(self), trainer.seed, epoch)
        assert trainer.samples_per_epoch is not None
        classes, m = np.unique(self.y), trainer.m_per_class
        rounds = -(-trainer.samples_per_epoch // (m * len(classes)))
        samples = np.empty((rounds, len(classes), m), np.intp)
        for index, label in enumerate(classes):
            rows = np.flatnonzero(self.y == label)
            seed = derive_seed(trainer.seed, "class", index)
            shuffled = shuffled_rows(np.arange(rounds * m) % len(rows), len(rows), seed, epoch)
            samples[:, index] = rows[shuffled].reshape(-1, m)
        count = rounds * len(classes)
        keys = shuffled_rows(np.arange(count), count, derive_seed(trainer.seed, "classes"), epoch)
        order = keys.reshape(rounds, -1).argsort(1)
        return np.take_along_axis(samples, order[..., None], 1).ravel()[: trainer.samples_per_epoch]


@dataclass(frozen=True)
class Logs:
    """The settings of a trial's loggers. Lightning's other processes get a copy."""

    names: Sequence[str]
    """The loggers besides `metrics.jsonl`."""
    trainer: BaseTrainer
    root: Path
    config: Mapping[str, Any]

    def write_metrics(self, folder: Path, metrics: Mapping[str, float]) -> None:
        """Log the only row of an estimator, or of a finished fold."""
        with self.open(folder) as loggers:
            for logger in loggers:
                logger.log({"step": 0, **metrics})

    def open(self, folder: Path, step: int = -1) -> AbstractContextManager[list[Logger]]:
        """Open the loggers, which continue their files after `step`. A `fast_dev_run` has none."""
        trainer = self.trainer
        wandb = {
            "mode": trainer.wandb_mode,
            "project": trainer.wandb_project,
            "entity": trainer.wandb_entity,
            "notes": trainer.wandb_notes,
            "job_type": "debug" if trainer.run_mode == RunModes.DEBUG else trainer.wandb_job_type,
            "group": self.root.resolve().name,
            "name": folder.relative_to(self.root).as_posix(),
            "config": dict(self.config),
        }
        output = None if trainer.run_mode == RunModes.FAST_DEV_RUN else folder
        return open_loggers(output, step, self.names, wandb=wandb, naming=numbers, csv_columns=("step",))


@dataclass(frozen=True)
class FitInputs:
    trial: Trial
    folder: Path
    train: Subset
    val: Subset
    """The validation rows, of which a refit has none."""
    regimes: NDArray[np.object_]
    """The regime of each validation row."""
    classes: int
    """The number of classes, which is 0 for a regression."""
    monitor: str
    custom_metrics: Sequence[CustomMetric]
    logs: Logs
    datamodule: str | None = None
    history: Sequence[Row] = ()
    """The chosen model's log row for each epoch, if this is a refit."""

    def val_metrics(self, scores: Scores) -> dict[str, float]:
        """Return the metrics of the validation rows, or of as many of the first as have scores."""
        rows = slice(scores.rows)
        return named_metrics("val", self.val.y[rows], scores, self.regimes[rows], self.custom_metrics)


class TargetScale(NamedTuple):
    """Standardises a regression's target for a built-in model. A trial's record has it under `target`."""

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, y: Floats) -> "TargetScale":
        return cls(float(y.mean()), float(y.std()) or 1.0)

    def standardise(self, subset: Subset) -> Subset:
        """Standardise the target. Rounding makes it equal in any unit, as trees amplify the last bit."""
        return replace(subset, y=np.round((subset.y - self.mean) / self.std, 7))

    def restore(self, outputs: Floats) -> Floats:
        """Return a model's outputs in the target's unit. The default scale leaves them as they are."""
        return outputs * self.std + self.mean


Predictor = Callable[[Subset], Scores]


class FitResult(NamedTuple):
    predictor: Predictor
    metrics: Mapping[str, float]
    """The metrics on the validation rows."""
    record: Mapping[str, Any]
    """The values that loading the model needs, besides its files."""


def epoch_rows(folder: Path) -> list[Row]:
    return [row for row in read_rows(folder) if "epoch" in row] if (folder / METRICS).exists() else []
