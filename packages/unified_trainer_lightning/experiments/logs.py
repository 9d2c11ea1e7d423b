"""The loggers of one trial."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unified_trainer.loggers.base import Logger, Row, numbers
from unified_trainer.loggers.factory import open_loggers
from unified_trainer.loggers.files import METRICS, read_rows
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.trainers import BaseTrainer


def epoch_rows(folder: Path) -> list[Row]:
    return [row for row in read_rows(folder) if "epoch" in row] if (folder / METRICS).exists() else []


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
