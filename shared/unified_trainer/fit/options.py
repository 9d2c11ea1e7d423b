"""The options of one `fit`, checked before its first step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args

from pydantic import InstanceOf, StrictStr

from unified_trainer.config.data import DATAFLOW_OPTIONS, STAGE_OPTIONS
from unified_trainer.config.schema import LoggerName, Precision
from unified_trainer.dataflow.profiles import flatten_options
from unified_trainer.loggers.factory import check_installed
from unified_trainer.schema.checking import check_fields
from unified_trainer.schema.types import (
    Flag,
    StrictCount,
    StrictNonNegative,
    StrictNonNegativeInt,
    StrictPath,
    expecting,
)
from unified_trainer.utils.errors import InputError, check_choice

MonitorMode = Literal["min", "max"]
CheckpointPath = Annotated[StrictPath | Callable[..., Any] | None, expecting("a path or a function")]


@dataclass(frozen=True)
class FitOptions:
    """The options of `fit`, except those of the dataflow. docs/mlx.md says what each means."""

    epochs: StrictNonNegativeInt | None = None
    max_steps: StrictCount | None = None
    gradient_accumulation_steps: StrictCount | None = None
    precision: Precision | None = None
    validation_data: Any = None
    monitor: Annotated[StrictStr | None, expecting("a name. Give a function as `metric`")] = None
    monitor_mode: MonitorMode | None = None
    metric: Any = None
    patience: StrictNonNegativeInt | None = None
    min_delta: StrictNonNegative = 0.0
    output_dir: StrictPath | None = None
    loggers: Annotated[InstanceOf[Sequence[str]], expecting("a list of names")] = ()
    log_interval: StrictCount = 10
    progress: Flag | None = None
    checkpoint_path: CheckpointPath = None
    save_best: Flag = False
    resume_from: Any = None
    metadata: Annotated[InstanceOf[Mapping[str, Any]] | None, expecting("a mapping")] = None
    keep_losses: Flag = True
    strict_data_reuse: Flag = True
    seed: StrictNonNegativeInt | None = None

    def __post_init__(self) -> None:
        for name, choices in (("monitor_mode", MonitorMode), ("precision", Precision)):
            if getattr(self, name) is not None:  # Checked first, to suggest the nearest choice.
                check_choice(f"`{name}`", getattr(self, name), get_args(choices))
        check_fields(self, FitOptions)
        for name in self.logger_names:
            check_choice("name in `loggers`", name, get_args(LoggerName))
        check_installed(self.logger_names)

    @property
    def last_epoch(self) -> int | None:
        """The number of epochs in all, or None for as many as `max_steps` takes."""
        return 1 if self.epochs is None and self.max_steps is None else self.epochs

    @property
    def logger_names(self) -> Sequence[str]:
        return [self.loggers] if isinstance(self.loggers, str) else self.loggers


_FIELDS = tuple(field.name for field in fields(FitOptions))


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options of a call, a preset or a task, and flatten them, so that they can override others."""
    for name in options:
        check_choice("option of `fit`", name, (*_FIELDS, *DATAFLOW_OPTIONS, *STAGE_OPTIONS))
    fit_options, dataflow_options = _partition(options)
    FitOptions(**fit_options)
    return fit_options | flatten_options(dataflow_options)


def split_options(options: Mapping[str, Any]) -> tuple[FitOptions, dict[str, Any]]:
    """Return the options of one call, and those of its dataflow."""
    values, dataflow_options = _partition(options)
    fit_options = FitOptions(**values)
    if fit_options.loggers and fit_options.output_dir is None:
        raise InputError("`loggers` write into a run's folder, but nothing says where. Give `output_dir`.")
    return fit_options, dataflow_options


def _partition(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    fit_options = {name: value for name, value in options.items() if name in _FIELDS}
    return fit_options, {name: value for name, value in options.items() if name not in _FIELDS}
