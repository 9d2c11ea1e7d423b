"""The logs and the progress of `fit`."""

from collections.abc import Iterator
from pathlib import Path

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.config.schema import WandbConfig
from unified_trainer.dataflow.reduce import LossAccumulator
from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.evaluation.losses import with_metrics
from unified_trainer.fit.bundle import json_safe
from unified_trainer.fit.learner import Learner
from unified_trainer.fit.options import FitOptions
from unified_trainer.fit.stepping import FitEngine
from unified_trainer.loggers.base import Logger
from unified_trainer.loggers.factory import open_in_folder
from unified_trainer.loggers.progress import ProgressLogger
from unified_trainer.loggers.rows import KEYS, RunRows
from unified_trainer.loggers.starts import StartRecord, record_start
from unified_trainer.loop.plan import LoopState
from unified_trainer.utils.console import shows_progress


def open_loggers(
    options: FitOptions, folder: Path | None, backend: str, source: Checkpoint | None, last_step: int | None
) -> Iterator[Logger]:
    """Yield the loggers one by one, so that the caller can close those it got."""
    step = source.manifest.step if source else 0
    if folder:
        after = source.manifest.backend if source else None
        record_start(folder, StartRecord(step=step, backend=backend, devices=1, after=after))
        settings = json_safe(vars(options) | {"validation_data": None, "resume_from": None})
        yield from open_in_folder(folder, options.logger_names, step, backend, WandbConfig(), settings)
    if shows_progress(options.progress):
        yield ProgressLogger(step, last_step, "rows")


class FitRows(RunRows):
    """Logs at each interval, and at the last step of an epoch. `has_files` is false for progress alone."""

    def __init__(
        self, engine: FitEngine, learner: Learner, loggers: list[Logger], *, has_files: bool
    ) -> None:
        super().__init__(engine, learner.backend, loggers)
        self._fit_engine, self._learner, self._has_files = engine, learner, has_files
        self._unlogged: tuple[Step, StepResult] | None = None
        self._checks_names = has_files

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        if self._checks_names:  # The first row may be many steps away.
            self._checks_names = False
            with_metrics(dict.fromkeys(KEYS), self._fit_engine.outcomes[0].metrics)
        self._unlogged = step, result
        super().stepped(state, step, result)

    def log(self, step: Step, result: StepResult) -> None:
        self._unlogged = None
        metrics = LossAccumulator(self._fit_engine.outcomes).metrics() if self._has_files else {}
        rate = self._learner.learning_rate()
        super().log(step._replace(learning_rate=rate), result._replace(metrics=metrics))

    def log_last_step(self) -> None:
        if self._unlogged:
            self.log(*self._unlogged)
