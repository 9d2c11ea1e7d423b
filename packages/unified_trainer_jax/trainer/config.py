"""The settings of `Trainer`, checked as they are made."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf, SkipValidation, StrictStr

from unified_trainer.engine.update_rule import GROWTH_INTERVAL, INITIAL_LOSS_SCALE, UpdateRule
from unified_trainer.loop.plan import ENDLESS, Plan
from unified_trainer.schema.checking import TYPE_ERROR, check_fields, check_value
from unified_trainer.schema.types import (
    Flag,
    StrictCount,
    StrictFraction,
    StrictInteger,
    StrictLossScale,
    StrictNonNegative,
    StrictNonNegativeInt,
    StrictPath,
    StrictPositive,
    expecting,
)
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe

log = logging.getLogger("unified_trainer.jax")

_Schedule = Annotated[Callable[[Any], Any], expecting("a function of the count of updates")]
_MetricName = Annotated[StrictStr, Field(min_length=1), expecting("the name of a metric")]
_Function = Annotated[Callable[..., Any], expecting("a function")]
_SAVING_FIELDS = ("save_steps", "save_at_end", "load_best_model_at_end")


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of a run. A step is one attempted update, and an epoch is one run through the loader."""

    max_steps: StrictCount | None = None
    """The step to stop at, with as many epochs as that takes. None is one epoch."""
    learning_rate: StrictNonNegative = 1e-3
    """The default optimizer's learning rate, if there is no `schedule`."""
    schedule: Annotated[_Schedule | None, TYPE_ERROR] = None
    """Maps the count of updates so far to the learning rate. With an `optimizer`, it only feeds the log."""
    optimizer: Any = None
    """Any Optax transformation. None is AdamW."""
    weight_decay: StrictNonNegative = 0.0
    """The default optimizer's weight decay, on all weights that train."""
    log_interval: StrictCount = 10
    """Steps between two logs, whose `loss` is the mean of the finite ones since the last."""
    seed: Annotated[StrictInteger, TYPE_ERROR] = 42
    """Decides the loss's keys and dropout, but not the initial weights or the loader's order."""
    jit_compile: SkipValidation[bool] = True
    """Compile the gradient, the update and the evaluation loss."""
    output_dir: StrictPath | None = None
    """The folder for checkpoints. Alone, it saves nothing."""
    save_steps: StrictCount | None = None
    """Steps between two saves."""
    save_total_limit: StrictCount | None = None
    """The number of checkpoints to keep. The newest and the best always stay."""
    save_at_end: Annotated[Flag, TYPE_ERROR] = False
    """Save the last step too."""
    save_optimizer_state: Annotated[Flag, TYPE_ERROR] = True
    """Save the optimizer's state, without which a checkpoint cannot be resumed."""
    save_async: Annotated[Flag, TYPE_ERROR] = False
    """Write in the background, one save at a time."""
    eval_strategy: Literal["no", "steps", "epoch"] = "no"
    """When to evaluate. `epoch` includes an epoch that `max_steps` cuts short."""
    eval_steps: StrictCount | None = None
    """Steps between two evaluations, with `eval_strategy="steps"`."""
    metric_for_best_model: Annotated[_MetricName, TYPE_ERROR] = "eval_loss"
    """The metric that decides the best model. `eval_` may be left out."""
    greater_is_better: Annotated[Flag | None, TYPE_ERROR] = None
    """That metric's direction. None follows its name: losses and errors fall, and all else rises.
    A resumed run keeps its direction."""
    load_best_model_at_end: Annotated[Flag, TYPE_ERROR] = False
    """Save each new best, and at the end load its weights and their average."""
    gradient_accumulation_steps: StrictCount = 1
    """Batches in a step. What is left of an epoch is a step of its own."""
    max_grad_norm: StrictPositive | None = None
    """Clip the gradients' global L2 norm to this."""
    compute_grad_norm: Annotated[Flag, TYPE_ERROR] = True
    """Log the gradients' norm even if it is not clipped. A gradient that is not finite is found anyway."""
    skip_non_finite: Annotated[Flag, TYPE_ERROR] = True
    """Drop the update if the loss or the norm is not finite."""
    ema_decay: StrictFraction | None = None
    """Keep an fp32 average of the weights, which starts from the initial ones."""
    loss_scale: StrictLossScale | Literal["dynamic"] | None = None
    """A factor for the loss that keeps fp16 gradients in range."""
    initial_loss_scale: StrictLossScale = INITIAL_LOSS_SCALE
    """The value at which a dynamic scale starts."""
    loss_scale_growth_interval: StrictCount = GROWTH_INTERVAL
    """Finite steps in a row after which a dynamic scale doubles. Any other step halves it."""

    def __post_init__(self) -> None:
        check_fields(self, TrainingConfig)
        if self.eval_strategy == "steps" and self.eval_steps is None:
            raise InputError("`eval_strategy` is 'steps', but `eval_steps` is None. Give the period.")
        if self.load_best_model_at_end and self.eval_strategy == "no":
            raise InputError("`load_best_model_at_end` needs evaluation. Set `eval_strategy`.")
        never_evaluates = (self.eval_steps or 0) > (self.max_steps or ENDLESS)
        if self.load_best_model_at_end and self.eval_strategy == "steps" and never_evaluates:
            raise InputError(
                "`load_best_model_at_end` needs an evaluation, but `eval_steps` is beyond `max_steps`."
            )
        for name in _SAVING_FIELDS:
            if getattr(self, name) and self.output_dir is None:
                raise InputError(f"`{name}` is set, but `output_dir` is None. Name a folder for checkpoints.")


def saves_checkpoints(config: TrainingConfig) -> bool:
    return any(getattr(config, name) for name in _SAVING_FIELDS)


def build_plan(config: TrainingConfig, patience: int | None) -> Plan:
    return Plan(
        config.seed,
        last_step=config.max_steps or ENDLESS,
        log_interval=config.log_interval,
        eval_steps={"no": None, "steps": config.eval_steps, "epoch": "epoch"}[config.eval_strategy],
        save_steps=config.save_steps,
        patience=patience,
        log_last=False,
        evaluate_last=config.eval_strategy == "epoch",
        save_last=config.save_at_end,
        save_best=config.load_best_model_at_end,
    )


def update_rule(config: TrainingConfig) -> UpdateRule:
    dynamic = config.loss_scale == "dynamic"
    return UpdateRule(
        max_grad_norm=config.max_grad_norm,
        skip_non_finite=config.skip_non_finite,
        initial_scale=config.initial_loss_scale if dynamic else float(config.loss_scale or 1),
        growth_interval=config.loss_scale_growth_interval if dynamic else None,
    )


def _warn_of_unused_fields(config: TrainingConfig) -> None:
    """Warn of each field that is set, but has no effect because of other fields."""
    reasons = {}
    if config.optimizer or config.schedule:
        reasons["learning_rate"] = "beside an `optimizer` or a `schedule`"
    if config.optimizer:
        reasons["weight_decay"] = "beside an `optimizer`"
    if config.eval_strategy != "steps":
        reasons["eval_steps"] = "unless `eval_strategy` is 'steps'"
    if not saves_checkpoints(config):
        reasons["save_total_limit"] = reasons["save_async"] = "while nothing is saved"
    if config.loss_scale != "dynamic":
        for name in ("initial_loss_scale", "loss_scale_growth_interval"):
            reasons[name] = "unless `loss_scale` is 'dynamic'"
    for name, reason in reasons.items():
        if getattr(config, name) != getattr(TrainingConfig, name):
            log.warning("`%s` has no effect %s.", name, reason)


@dataclass(frozen=True)
class DatasetConfig:
    """The caller's loaders. Nothing here downloads, batches or shuffles."""

    train_dataloader: Iterable[Any] | None = None
    """The training batches, each of which may be any pytree. This field is required."""
    validation_dataloader: Iterable[Any] | None = None
    """The batches to evaluate on."""
    batch_sharding: Any = None
    """One sharding for all arrays of a batch, or a tree of them. None replicates it on the model's mesh."""
    prefetch_size: int = 2
    """Batches that are put on the device ahead, without a thread."""

    def __post_init__(self) -> None:
        for name in ("train_dataloader", "validation_dataloader"):
            loader = getattr(self, name)
            is_iterable = hasattr(loader, "__iter__") and not isinstance(loader, str | bytes)
            if not (is_iterable or (loader is None and name != "train_dataloader")):
                fix = "Wrap a factory in `Data.from_`" if callable(loader) else "Give an iterable of batches"
                raise TypeError(f"`{name}` is {describe(loader)}. {fix}.")
        check_value("prefetch_size", self.prefetch_size, StrictNonNegativeInt)


def check_arguments(
    config: Any, data: Any, has_aux: Any, patience: Any, compute: Any, finalize: Any, progress: Any
) -> None:
    """Refuse bad arguments of `Trainer`, and warn of settings that have no effect."""
    check_value("training_config", config, InstanceOf[TrainingConfig], TypeError)
    check_value("dataset_config", data, InstanceOf[DatasetConfig], TypeError)
    check_value("loss_has_aux", has_aux, Flag, TypeError)
    check_value("progress", progress, Flag | None, TypeError)
    check_value("compute_metrics", compute, _Function | None, TypeError)
    check_value("finalize_metrics", finalize, _Function | None, TypeError)
    optimizer = config.optimizer
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"`optimizer` is {optimizer!r}. Give an Optax transformation, as `optax.adam(1e-3)`.")
    check_value("patience", patience, StrictNonNegativeInt | None)
    if patience is not None and config.eval_strategy == "no":
        raise InputError("`patience` counts evaluations, but `eval_strategy` is 'no'. Set it.")
    if finalize and not compute:
        raise InputError("`finalize_metrics` gets what `compute_metrics` gives, but that is None. Give both.")
    _warn_of_unused_fields(config)
