"""The checked options of a call of `fit`, and the trainer's artifact policy, which they override."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import InstanceOf, StrictStr

from unified_trainer.config.data import DATAFLOW_OPTIONS, STAGE_OPTIONS
from unified_trainer.config.schema import LoggerName, Precision
from unified_trainer.dataflow.profiles import flatten_options
from unified_trainer.loggers.factory import check_installed
from unified_trainer.schema.checking import check_fields, check_value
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


_SECTIONS = {
    "checkpoint": {"path": "path", "strategy": "strategy", "every": "every"},
    "retention": {"keep_last_n": "keep_last_n"},
    "run_bundle": {"enabled": "bundles", "path": "bundle_path", "config": "bundle_config"},
}
"""The field of `ArtifactPolicy` for each key of each argument of `artifact_policy`."""


@dataclass(frozen=True)
class ArtifactPolicy:
    """The arguments of `artifact_policy`, flattened: what a trainer saves, keeps and resumes from."""

    path: CheckpointPath = None
    strategy: str = "latest"
    every: StrictCount | None = None
    keep_last_n: StrictCount | None = None
    resume: Any = None
    bundles: Flag = False
    bundle_path: Any = None
    bundle_config: Any = None

    def __post_init__(self) -> None:
        check_choice("`strategy`", self.strategy, ("latest", "best", "every"))
        for section, keys in _SECTIONS.items():
            for key, field in keys.items():
                check_value(f"{section}.{key}", getattr(self, field), ArtifactPolicy.__annotations__[field])
        if self.every is not None and self.strategy != "every":
            raise InputError(
                f"`every` has no effect with the strategy {self.strategy!r}. Set that to 'every'."
            )
        if self.bundles:
            check_value("run_bundle.path", self.bundle_path, StrictPath)

    def with_arguments(self, arguments: Mapping[str, Any]) -> Self:
        """Return a copy in which each given argument of `artifact_policy` replaces the earlier one."""
        values = {name: value for name, value in arguments.items() if name == "resume"}
        for section in arguments.keys() & _SECTIONS.keys():
            keys, given = _SECTIONS[section], arguments[section] or {}
            if not isinstance(given, Mapping):
                raise InputError(f"`{section}` is {given!r}. Give a mapping with any of {', '.join(keys)}.")
            for key in given:
                check_choice(f"key of `{section}`", key, keys)
            values |= {field: given.get(key, getattr(ArtifactPolicy, field)) for key, field in keys.items()}
            if section == "run_bundle":
                values["bundles"] = given.get("enabled", bool(given))
            elif "every" in given:
                values["strategy"] = given.get("strategy", "every")
        return replace(self, **values)

    def for_call(self, options: Mapping[str, Any]) -> Self:
        """Return the policy of one call of `fit`, whose options take precedence."""
        policy = replace(self, path=options.get("checkpoint_path", self.path))
        if options.get("save_best"):
            policy = replace(policy, strategy="best", every=None)
        elif "save_best" in options and self.strategy == "best":
            policy = replace(policy, strategy="latest")
        needs_path = {
            "`save_best`": options.get("save_best"),
            "`metadata`": options.get("metadata"),
            "`artifact_policy`": "checkpoint_path" not in options
            and (self.keep_last_n or self.strategy != "latest"),
        }
        for name, is_set in needs_path.items():
            if is_set and policy.path is None and options.get("output_dir") is None:
                raise InputError(
                    f"{name} needs a place for checkpoints. Give `checkpoint_path` or `output_dir`."
                )
        return policy

    def to_dict(self) -> dict[str, Any]:
        """Return the policy as the arguments of `artifact_policy`."""
        sections = {
            section: {key: getattr(self, field) for key, field in keys.items()}
            for section, keys in _SECTIONS.items()
        }
        return sections | {"resume": self.resume}
