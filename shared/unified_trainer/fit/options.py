"""The options of one `fit`, checked before its first step."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from unified_trainer.dataflow.callables import Context, with_dict
from unified_trainer.dataflow.profiles import DATAFLOW_OPTIONS, flat_options
from unified_trainer.dataflow.specs import is_whole_number
from unified_trainer.dataflow.split import OPTIONS
from unified_trainer.errors import InputError, check_choice
from unified_trainer.fit.learner import is_number
from unified_trainer.loop.best import Best

_LOSSES = {"epoch_loss": "epoch_loss", "val_loss": "val_loss", "validation_loss": "val_loss"}
_METRIC_KEYS = (
    *("epoch", "epoch_loss", "epoch_losses", "val_loss", "validation_losses", "losses", "batches"),
    *("validation_batches", "metrics", "val_metrics", "model", "optimizer"),
)


@dataclass(frozen=True)
class FitOptions:
    """All but those of the dataflow. docs/mlx.md says what each means."""

    epochs: int = 1
    validation_data: Any = None
    monitor: str = "epoch_loss"
    monitor_mode: str = "min"
    metric: Any = None
    patience: int | None = None
    min_delta: float = 0.0
    checkpoint_path: Any = None
    save_best: bool = False
    resume_from: Any = None
    metadata: Mapping[str, Any] | None = None
    keep_losses: bool = True
    strict_data_reuse: bool = True
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "patience", "seed"):
            value = getattr(self, name)
            is_count = is_whole_number(value) and value >= 0
            self._require(name, is_count or (value is None and name != "epochs"), "a whole number from 0 on")
        for name in ("save_best", "keep_losses", "strict_data_reuse"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("min_delta", is_number(self.min_delta) and self.min_delta >= 0, "a number from 0 on")
        self._require("monitor", isinstance(self.monitor, str), "a name, and a function as `metric`")
        self._require("metadata", isinstance(self.metadata, Mapping | None), "a mapping")
        self._require("checkpoint_path", is_path_or_function(self.checkpoint_path), "a path or a function")
        check_choice("`monitor_mode`", self.monitor_mode, ("min", "max"))

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"`{name}` is {getattr(self, name)!r}. Give {wanted}.")

    def no_best_yet(self) -> Best:
        return Best.of(_LOSSES.get(self.monitor, self.monitor), self.monitor_mode == "max")

    def monitored(self, metrics: Mapping[str, Callable[..., Any]]) -> Callable[[Context], Any]:
        """What gives an epoch's value. `metrics` are the registered ones."""
        function = self.metric
        if isinstance(function, str):
            check_choice("`metric`", function, metrics)
            function = metrics[function]
        elif function is None:
            check_choice("`monitor`", self.monitor, [*_LOSSES, *metrics])
            if self.monitor in _LOSSES:
                if (key := _LOSSES[self.monitor]) == "val_loss" and self.validation_data is None:
                    raise InputError(
                        f"`monitor` is {self.monitor!r}, but there is no `validation_data`. Give some, or "
                        "monitor `epoch_loss`."
                    )
                return lambda context: context[key]
            function = metrics[self.monitor]
        return with_dict(function, _METRIC_KEYS, "`metric`")


_OWN = tuple(field.name for field in fields(FitOptions))


def is_path_or_function(value: Any) -> bool:
    return value is None or callable(value) or (isinstance(value, str | os.PathLike) and value != "")


def checked_layer(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a call, a preset or a task, flat, so that one layer can be laid over another."""
    for name in options:
        check_choice("option of `fit`", name, (*_OWN, *DATAFLOW_OPTIONS, *OPTIONS))
    own = {name: value for name, value in options.items() if name in _OWN}
    FitOptions(**own)
    return own | flat_options({name: value for name, value in options.items() if name not in _OWN})


def take_apart(options: Mapping[str, Any]) -> tuple[FitOptions, dict[str, Any]]:
    """The second part is the dataflow's."""
    own = FitOptions(**{name: value for name, value in options.items() if name in _OWN})
    return own, {name: value for name, value in options.items() if name not in _OWN}


def perplexity(epoch_loss: float | None, val_loss: float | None) -> float | None:
    loss = epoch_loss if val_loss is None else val_loss
    return None if loss is None else math.inf if loss > 700 else math.exp(loss)
