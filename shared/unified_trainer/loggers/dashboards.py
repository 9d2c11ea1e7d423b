"""TensorBoard and Weights & Biases. Each is imported only when it is asked for."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unified_trainer.loggers.base import Logger, Row, scalars
from unified_trainer.utils.errors import InputError

Naming = Callable[[Row], dict[str, float]]


class TensorBoardLogger(Logger):
    def __init__(self, folder: Path, step: int | None, naming: Naming = scalars) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._naming = Event, naming
        self._writer = EventFileWriter(str(folder))
        # This event makes TensorBoard drop what an earlier process logged after the checkpoint.
        if step is not None:
            self._add(step + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, row: Row) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in self._naming(row).items()]
        self._add(row["step"], summary={"value": values})

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandbLogger(Logger):
    """A run of Weights & Biases. `settings` go to `wandb.init`."""

    def __init__(self, mode: Any = None, naming: Naming = scalars, **settings: Any) -> None:
        self._naming = naming
        mode = mode or os.environ.get("WANDB_MODE", "offline")
        if mode != "online":  # Offline, W&B would still send its crash reports.
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        try:
            self._run = wandb.init(
                mode=mode, reinit="create_new", settings=wandb.Settings(console="off"), **settings
            )
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {error} Run `wandb login`, or set `wandb.mode=offline`."
            ) from error
        self.id = self._run.id

    def log(self, row: Row) -> None:
        self._run.log(self._naming(row), step=row["step"])

    def close(self) -> None:
        self._run.finish()
