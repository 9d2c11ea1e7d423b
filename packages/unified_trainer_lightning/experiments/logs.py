"""The loggers of one trial."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unified_trainer.loggers.base import Logger, Row, numbers
from unified_trainer.loggers.dashboards import TensorBoardLogger, WandbLogger
from unified_trainer.loggers.files import METRICS, CsvLogger, JsonLinesLogger, read_rows
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.trainers import BaseTrainer


def epoch_rows(folder: Path) -> list[Row]:
    return [row for row in read_rows(folder) if "epoch" in row] if (folder / METRICS).exists() else []


class _LoggerList(Logger):
    def __init__(self, loggers: Sequence[Logger]) -> None:
        self._loggers = loggers

    def log(self, row: Row) -> None:
        for logger in self._loggers:
            logger.log(row)

    def flush(self) -> None:
        for logger in self._loggers:
            logger.flush()


@dataclass(frozen=True)
class Logs:
    """The settings of a trial's loggers. Lightning's other processes get a copy."""

    names: Sequence[str]
    """The loggers besides `metrics.jsonl`."""
    trainer: BaseTrainer
    root: Path
    config: Mapping[str, Any]

    @contextmanager
    def open(self, folder: Path, step: int = -1) -> Iterator[Logger]:
        """Yield one logger that writes to all of them, and continues their files after `step`."""
        with ExitStack() as stack:
            yield _LoggerList(
                [stack.enter_context(closing(logger)) for logger in self._open_each(folder, step)]
            )

    def _open_each(self, folder: Path, step: int) -> Iterator[Logger]:
        trainer = self.trainer
        if trainer.run_mode == RunModes.FAST_DEV_RUN:
            return
        yield JsonLinesLogger(folder, step)
        if "csv" in self.names:
            yield CsvLogger(folder, ("step",))
        if "tensorboard" in self.names:
            yield TensorBoardLogger(folder / "tensorboard", step, numbers)
        if "wandb" in self.names:
            yield WandbLogger(
                trainer.wandb_mode,
                numbers,
                project=trainer.wandb_project,
                entity=trainer.wandb_entity,
                notes=trainer.wandb_notes,
                job_type="debug" if trainer.run_mode == RunModes.DEBUG else trainer.wandb_job_type,
                dir=folder,
                group=self.root.resolve().name,
                name=folder.relative_to(self.root).as_posix(),
                config=dict(self.config),
            )
