"""The callbacks of the JAX `Trainer`: their base, and those for TensorBoard and Weights & Biases."""

import os
from collections.abc import Mapping
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from unified_trainer.loggers.base import Logger, scalars
from unified_trainer.loggers.dashboards import TensorBoardLogger, WandbLogger
from unified_trainer.utils.errors import install_command, quoted

if TYPE_CHECKING:
    from unified_trainer_jax.trainer.trainer import Trainer


class TrainerCallback:
    """The hooks of a callback. Any object with one of them will do. In each, `trainer.model` is current."""

    def on_train_begin(self, trainer: "Trainer") -> None: ...

    def on_step_end(self, trainer: "Trainer", logs: dict[str, Any]) -> None:
        """Handle any step. With this hook, the host waits for the device each time."""

    def on_log(self, trainer: "Trainer", logs: dict[str, Any]) -> None: ...

    def on_evaluate(self, trainer: "Trainer", metrics: dict[str, Any]) -> None: ...

    def on_save(self, trainer: "Trainer", checkpoint_path: str) -> None:
        """Handle a checkpoint once it is complete, on process 0."""

    def on_train_end(self, trainer: "Trainer") -> None: ...


HOOKS = [name for name in vars(TrainerCallback) if name.startswith("on_")]


def check_callback(callback: Any) -> None:
    if isinstance(callback, type):
        raise TypeError(f"The callback {callback.__name__} is a class. Give an instance.")
    if not any(callable(getattr(callback, hook, None)) for hook in HOOKS):
        raise TypeError(f"The callback {callback!r} has no hook. Give it any of: {quoted(HOOKS)}.")


def has_hook(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(TrainerCallback, hook)


class Reporter(TrainerCallback):
    """A callback that reports from process 0, and closes only what it has opened itself."""

    _logger: Logger | None = None

    def _open(self, trainer: "Trainer", *, trains: bool) -> Logger | None:
        """Open a logger, or return None if the user gave the callback something to write to."""
        raise NotImplementedError

    def _write(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def on_train_begin(self, trainer: "Trainer") -> None:
        if jax.process_index() == 0:
            self._logger = self._logger or self._open(trainer, trains=True)

    def on_log(self, trainer: "Trainer", logs: dict[str, Any]) -> None:
        if jax.process_index() == 0:
            self._logger = self._logger or self._open(trainer, trains=False)
        if self._logger:
            self._logger.log(logs)
        elif jax.process_index() == 0:
            self._write(scalars(logs), logs["step"])

    def on_train_end(self, trainer: "Trainer") -> None:
        self.close()

    def close(self) -> None:
        logger, self._logger = self._logger, None
        if logger:
            logger.close()


def _require(module: str, callback: object) -> None:
    if find_spec(module) is None:
        raise ImportError(f"`{type(callback).__name__}` needs {module}. Run {install_command(module)}.")


class TensorBoardCallback(Reporter):
    """Writes `train/*` and `eval/*` to `log_dir` (by default `<output_dir>/runs`) or to a `writer`."""

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, writer: Any = None) -> None:
        self._log_dir, self._writer = log_dir, writer
        self._default_folder = Path("runs", datetime.now().strftime("%Y-%m-%d_%H-%M-%S-%f"))

    def _open(self, trainer: "Trainer", *, trains: bool) -> Logger | None:
        if self._writer is not None:
            return None
        _require("tensorboard", self)
        root = trainer.training_config.output_dir
        folder = self._log_dir or (Path(root, "runs") if root else self._default_folder)
        return TensorBoardLogger(Path(folder).expanduser(), trainer.global_step if trains else None)

    def _write(self, values: dict[str, float], step: int) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        super().close()
        if hasattr(self._writer, "flush"):
            self._writer.flush()


class WandbCallback(Reporter):
    """Logs to `run`, or to one that it starts, offline unless `mode` or `WANDB_MODE` says otherwise."""

    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        config: Mapping[str, Any] | None = None,
        run: Any = None,
        mode: str | None = None,
    ) -> None:
        self._run = run
        self._settings: dict[str, Any] = {"project": project, "name": name, "config": config, "mode": mode}

    def _open(self, trainer: "Trainer", *, trains: bool) -> Logger | None:
        if self._run is not None:
            return None
        _require("wandb", self)
        logger = WandbLogger(dir=trainer.training_config.output_dir, **self._settings)
        self._settings |= {"id": logger.id, "resume": "allow"}  # A later `evaluate` belongs to the same run.
        return logger

    def _write(self, values: dict[str, float], step: int) -> None:
        self._run.log(values, step=step)
