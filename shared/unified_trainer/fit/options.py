"""The options of one `fit`, checked before its first step."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

from unified_trainer.config.data import DATAFLOW_OPTIONS, STAGE_OPTIONS
from unified_trainer.config.schema import LoggerName, Precision
from unified_trainer.dataflow.profiles import flat_options
from unified_trainer.dataflow.specs import is_whole_number
from unified_trainer.fit.learner import is_number
from unified_trainer.loggers.factory import check_installed
from unified_trainer.utils.errors import InputError, check_choice

_LEAST = {
    "epochs": 0,
    "patience": 0,
    "seed": 0,
    "max_steps": 1,
    "gradient_accumulation_steps": 1,
    "log_interval": 1,
}


@dataclass(frozen=True)
class FitOptions:
    """All options but those of the dataflow. docs/mlx.md says what each means."""

    epochs: int | None = None
    max_steps: int | None = None
    gradient_accumulation_steps: int | None = None
    precision: Precision | None = None
    validation_data: Any = None
    monitor: str | None = None
    monitor_mode: str | None = None
    metric: Any = None
    patience: int | None = None
    min_delta: float = 0.0
    output_dir: str | os.PathLike[str] | None = None
    loggers: str | Sequence[str] = ()
    log_interval: int = 10
    progress: bool | None = None
    checkpoint_path: Any = None
    save_best: bool = False
    resume_from: Any = None
    metadata: Mapping[str, Any] | None = None
    keep_losses: bool = True
    strict_data_reuse: bool = True
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            self._require(name, is_whole_number(value) and value >= least, f"a whole number from {least} on")
        for name in ("save_best", "keep_losses", "strict_data_reuse", "progress"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("min_delta", is_number(self.min_delta) and self.min_delta >= 0, "a number from 0 on")
        self._require("monitor", isinstance(self.monitor, str), "a name, and a function as `metric`")
        self._require("metadata", isinstance(self.metadata, Mapping), "a mapping")
        self._require("checkpoint_path", is_path_or_function(self.checkpoint_path), "a path or a function")
        is_folder = is_path_or_function(self.output_dir) and not callable(self.output_dir)
        self._require("output_dir", is_folder, "a folder")
        self._require("loggers", isinstance(self.loggers, Sequence), "a list of names")
        for name, choices in (("monitor_mode", ("min", "max")), ("precision", get_args(Precision))):
            if getattr(self, name) is not None:
                check_choice(f"`{name}`", getattr(self, name), choices)
        for name in self.logger_names:
            check_choice("name in `loggers`", name, get_args(LoggerName))
        check_installed(self.logger_names)

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        is_unset = getattr(self, name) is None and getattr(FitOptions, name) is None
        if not (holds or is_unset):
            raise InputError(f"`{name}` is {getattr(self, name)!r}. Give {wanted}.")

    @property
    def last_epoch(self) -> int | None:
        """The number of epochs in all, or None for as many as `max_steps` takes."""
        return 1 if self.epochs is None and self.max_steps is None else self.epochs

    @property
    def logger_names(self) -> Sequence[str]:
        return [self.loggers] if isinstance(self.loggers, str) else self.loggers


_OWN = tuple(field.name for field in fields(FitOptions))


def is_path_or_function(value: Any) -> bool:
    return value is None or callable(value) or (isinstance(value, str | os.PathLike) and value != "")


def checked_layer(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a call, a preset or a task, flat, so that one layer can be laid over another."""
    for name in options:
        check_choice("option of `fit`", name, (*_OWN, *DATAFLOW_OPTIONS, *STAGE_OPTIONS))
    own = {name: value for name, value in options.items() if name in _OWN}
    FitOptions(**own)
    return own | flat_options({name: value for name, value in options.items() if name not in _OWN})


def take_apart(options: Mapping[str, Any]) -> tuple[FitOptions, dict[str, Any]]:
    """Return the options of one call, and those of its dataflow."""
    own = FitOptions(**{name: value for name, value in options.items() if name in _OWN})
    if own.loggers and own.output_dir is None:
        raise InputError("`loggers` write into a run's folder, but nothing says where. Give `output_dir`.")
    return own, {name: value for name, value in options.items() if name not in _OWN}
