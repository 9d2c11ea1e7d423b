"""The settings of `Trainer`, checked as they are made."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from unified_trainer.dataflow.specs import is_whole_number
from unified_trainer.engine.update_rule import GROWTH_INTERVAL, INITIAL_LOSS_SCALE, UpdateRule
from unified_trainer.fit.learner import is_number
from unified_trainer.loop.plan import ENDLESS, Plan
from unified_trainer.schema.types import MAX_LOSS_SCALE
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.trees import describe


@dataclass(frozen=True)
class TrainingConfig:
    """A step is one attempted update, and a pass is one run through the loader."""

    max_steps: int | None = None
    """The step to stop at, with as many passes as that takes. None is one pass."""
    learning_rate: float = 1e-3
    """Of the default optimizer, without a `schedule`."""
    schedule: Callable[[Any], Any] | None = None
    """From the count of updates so far to the rate. With an `optimizer`, it only feeds the log."""
    optimizer: Any = None
    """Any Optax transformation. None is AdamW."""
    weight_decay: float = 0.0
    """Of the default optimizer, on all weights that train."""
    log_interval: int = 10
    """Steps between two logs, whose `loss` is the mean of the finite ones since the last."""
    seed: int = 42
    """For the loss's keys and dropout; not for the initial weights or the loader."""
    jit_compile: bool = True
    """Compile the gradient, the update and the evaluation loss."""
    output_dir: str | os.PathLike[str] | None = None
    """Where checkpoints go. Alone, it saves nothing."""
    save_steps: int | None = None
    """Steps between two saves."""
    save_total_limit: int | None = None
    """The checkpoints to keep. The newest and the best always stay."""
    save_at_end: bool = False
    """Save the last step too."""
    save_optimizer_state: bool = True
    """Without it, a checkpoint cannot be resumed."""
    save_async: bool = False
    """Write in the background, one save at a time."""
    eval_strategy: Literal["no", "steps", "epoch"] = "no"
    """`epoch` evaluates after each pass, also one that `max_steps` cuts short."""
    eval_steps: int | None = None
    """Steps between two evaluations, with `eval_strategy="steps"`."""
    metric_for_best_model: str = "eval_loss"
    """`eval_` may be left out."""
    greater_is_better: bool | None = None
    """None follows the name: losses and errors fall, and all else rises. A resumed run keeps its own."""
    load_best_model_at_end: bool = False
    """Save each new best, and at the end load its weights and their average."""
    gradient_accumulation_steps: int = 1
    """Batches in a step. What is left of a pass is a step of its own."""
    max_grad_norm: float | None = None
    """Clip the gradients' global L2 norm to this."""
    compute_grad_norm: bool = True
    """False logs None, unless the norm is clipped. A gradient that is not finite is still found."""
    skip_non_finite: bool = True
    """Drop the update if the loss or the norm is not finite."""
    ema_decay: float | None = None
    """Keep an fp32 average of the weights, which starts from the initial ones."""
    loss_scale: float | Literal["dynamic"] | None = None
    """A factor for the loss that keeps fp16 gradients in range."""
    initial_loss_scale: float = INITIAL_LOSS_SCALE
    """Where a dynamic scale starts."""
    loss_scale_growth_interval: int = GROWTH_INTERVAL
    """Finite steps in a row after which a dynamic scale doubles. Any other step halves it."""

    def __post_init__(self) -> None:
        for names, holds, wanted, error in _RULES:
            for name in names.split():
                value = getattr(self, name)
                if not (value is None and getattr(TrainingConfig, name) is None) and not holds(value):
                    raise error(f"`{name}` is {value!r}. Give {wanted}.")
        if self.eval_strategy == "steps" and self.eval_steps is None:
            raise InputError("`eval_strategy` is 'steps', but `eval_steps` is None. Give the period.")
        if self.load_best_model_at_end and self.eval_strategy == "no":
            raise InputError("`load_best_model_at_end` needs evaluation. Set `eval_strategy`.")
        if (
            self.load_best_model_at_end
            and self.eval_strategy == "steps"
            and (self.eval_steps or 0) > (self.max_steps or math.inf)
        ):
            raise InputError(
                "`load_best_model_at_end` needs an evaluation, but `eval_steps` is beyond `max_steps`."
            )
        for name in _SAVING:
            if getattr(self, name) and self.output_dir is None:
                raise InputError(f"`{name}` is set, but `output_dir` is None. Name a folder for checkpoints.")


_SAVING = ("save_steps", "save_at_end", "load_best_model_at_end")
_RULES: list[tuple[str, Callable[[Any], Any], str, type[Exception]]] = [
    (
        "max_steps log_interval save_steps save_total_limit eval_steps gradient_accumulation_steps "
        "loss_scale_growth_interval",
        lambda value: is_whole_number(value) and value >= 1,
        "a whole number from 1 on",
        InputError,
    ),
    (
        "save_at_end save_optimizer_state save_async greater_is_better load_best_model_at_end "
        "compute_grad_norm skip_non_finite",
        lambda value: isinstance(value, bool),
        "True or False",
        TypeError,
    ),
    (
        "learning_rate weight_decay",
        lambda value: is_number(value) and value >= 0,
        "a number from 0 on",
        InputError,
    ),
    ("max_grad_norm", lambda value: is_number(value) and value > 0, "a number above 0", InputError),
    ("initial_loss_scale", lambda value: _is_scale(value), "a number above 0, up to 2**64", InputError),
    (
        "loss_scale",
        lambda value: _is_scale(value) or value == "dynamic",
        "a number above 0, or 'dynamic'",
        InputError,
    ),
    ("ema_decay", lambda value: is_number(value) and 0 < value < 1, "a number between 0 and 1", InputError),
    (
        "eval_strategy",
        lambda value: value in ("no", "steps", "epoch"),
        "'no', 'steps' or 'epoch'",
        InputError,
    ),
    ("seed", is_whole_number, "a whole number", TypeError),
    ("schedule", callable, "a function of the count of updates", TypeError),
    (
        "metric_for_best_model",
        lambda value: isinstance(value, str) and value,
        "the name of a metric",
        TypeError,
    ),
    (
        "output_dir",
        lambda value: isinstance(value, str | os.PathLike) and value != "",
        "a folder",
        InputError,
    ),
]


def _is_scale(value: Any) -> bool:
    return is_number(value) and 0 < value <= MAX_LOSS_SCALE


def saves(config: TrainingConfig) -> bool:
    return any(getattr(config, name) for name in _SAVING)


def plan_of(config: TrainingConfig, patience: int | None) -> Plan:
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


def without_effect(config: TrainingConfig) -> list[str]:
    """A sentence for each field that is set but that others make idle."""
    reasons = {
        "learning_rate": (config.optimizer or config.schedule) and "beside an `optimizer` or a `schedule`",
        "weight_decay": config.optimizer and "beside an `optimizer`",
        "eval_steps": config.eval_strategy != "steps" and "unless `eval_strategy` is 'steps'",
        **dict.fromkeys(("save_total_limit", "save_async"), not saves(config) and "while nothing is saved"),
        **dict.fromkeys(
            ("initial_loss_scale", "loss_scale_growth_interval"),
            config.loss_scale != "dynamic" and "unless `loss_scale` is 'dynamic'",
        ),
    }
    changed = (name for name in reasons if getattr(config, name) != getattr(TrainingConfig, name))
    return [f"`{name}` has no effect {reasons[name]}." for name in changed if reasons[name]]


@dataclass(frozen=True)
class DatasetConfig:
    """The loaders are the caller's: nothing here downloads, batches or shuffles."""

    train_dataloader: Iterable[Any] | None = None
    """Required. It yields batches, which may be any pytree."""
    validation_dataloader: Iterable[Any] | None = None
    """For evaluation."""
    batch_sharding: Any = None
    """One sharding for all arrays of a batch, or a tree of them. None replicates it on the model's mesh."""
    prefetch_size: int = 2
    """Batches that are put on the device ahead, without a thread."""

    def __post_init__(self) -> None:
        for name in ("train_dataloader", "validation_dataloader"):
            loader = getattr(self, name)
            is_iterable = hasattr(loader, "__iter__") and not isinstance(loader, str | bytes)
            if not (is_iterable or (loader is None and name != "train_dataloader")):
                fix = (
                    "Wrap a factory in `Data.from_`." if callable(loader) else "Give an iterable of batches."
                )
                raise TypeError(f"`{name}` is {describe(loader)}. {fix}")
        if not (is_whole_number(self.prefetch_size) and self.prefetch_size >= 0):
            raise InputError(f"`prefetch_size` is {self.prefetch_size!r}. Give a whole number from 0 on.")


def check_arguments(
    config: Any, data: Any, has_aux: Any, patience: Any, compute: Any, finalize: Any, progress: Any
) -> None:
    """Refuse bad arguments of `Trainer`."""
    kinds = {
        "training_config": (isinstance(config, TrainingConfig), config, "a `TrainingConfig`"),
        "dataset_config": (isinstance(data, DatasetConfig), data, "a `DatasetConfig`"),
        "loss_has_aux": (isinstance(has_aux, bool), has_aux, "True or False"),
        "progress": (isinstance(progress, bool | None), progress, "True, False or None"),
        "compute_metrics": (compute is None or callable(compute), compute, "a function"),
        "finalize_metrics": (finalize is None or callable(finalize), finalize, "a function"),
    }
    for name, (holds, value, wanted) in kinds.items():
        if not holds:
            raise TypeError(f"`{name}` is a {type(value).__name__}. Give {wanted}.")
    if config.optimizer is not None and not all(
        hasattr(config.optimizer, name) for name in ("init", "update")
    ):
        raise TypeError(
            f"`optimizer` is {config.optimizer!r}. Give an Optax transformation, as `optax.adam(1e-3)`."
        )
    if patience is not None and not (is_whole_number(patience) and patience >= 0):
        raise InputError(f"`patience` is {patience!r}. Give a whole number from 0 on, or None.")
    if patience is not None and config.eval_strategy == "no":
        raise InputError("`patience` counts evaluations, but `eval_strategy` is 'no'. Set it.")
    if finalize and not compute:
        raise InputError("`finalize_metrics` gets what `compute_metrics` gives, but that is None. Give both.")
