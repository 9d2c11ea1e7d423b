"""TensorBoard and Weights & Biases. Each is imported only when it is asked for."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from unified_trainer.loggers.base import Logger, Row, completion_of, scalars
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.terminal import escaped

Naming = Callable[[Row], dict[str, float]]


class TensorBoardLogger(Logger):
    """Writes event files. With a `step`, they go on from that step of an earlier process."""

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

    def log_samples(self, rows: Sequence[Row]) -> None:
        metadata = {"plugin_data": {"plugin_name": "text"}}
        for index, row in enumerate(rows):
            text = f"Prompt:\n\n{_as_code(row['prompt'])}\n\nCompletion:\n\n{_as_code(completion_of(row))}"
            tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
            value = {"tag": f"samples/{index}", "tensor": tensor, "metadata": metadata}
            self._add(row["step"], summary={"value": [value]})

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _as_code(text: str) -> str:
    """Return Markdown that shows a text as it is. Unlike a fence, an indented block has no end to forge."""
    return "\n".join(f"    {line}" for line in escaped(text).split("\n"))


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

    def log_samples(self, rows: Sequence[Row]) -> None:
        import wandb

        data = [[row["step"], row["prompt"], completion_of(row)] for row in rows]
        table = wandb.Table(columns=["step", "prompt", "completion"], data=data)
        self._run.log({"samples": table}, step=rows[0]["step"])

    def close(self) -> None:
        self._run.finish()
