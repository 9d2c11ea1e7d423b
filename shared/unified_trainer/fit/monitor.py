"""The number by which `fit` tells a better epoch from a worse one, and its direction."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.ledger import FIT
from unified_trainer.engine.user_loss import is_scalar
from unified_trainer.evaluation.losses import perplexity_of
from unified_trainer.fit.options import FitOptions
from unified_trainer.loop.best import Best, direction_of
from unified_trainer.utils.errors import InputError, check_choice, quoted
from unified_trainer.utils.trees import describe
from unified_trainer.utils.user_code import Context, bind_dict, name_of

log = logging.getLogger(__name__)

_LOSSES = {"epoch_loss": "epoch_loss", "val_loss": "val_loss", "validation_loss": "val_loss"}
_METRIC_KEYS = (
    *("epoch", "epoch_loss", "epoch_losses", "val_loss", "validation_losses", "losses", "batches"),
    *("validation_batches", "metrics", "val_metrics", "model", "optimizer"),
)


def perplexity(epoch_loss: float | None, val_loss: float | None) -> float | None:
    loss = epoch_loss if val_loss is None else val_loss
    return None if loss is None else perplexity_of(loss)


class Monitor:
    """The value that picks the best epoch. `registered` has the trainer's named metrics.

    A run that goes on from `source` keeps its monitor and its direction, unless the options name them.
    """

    def __init__(
        self, options: FitOptions, registered: Mapping[str, Callable[..., Any]], source: Checkpoint | None
    ) -> None:
        stored = source.manifest.loop.best if source else None
        if stored and stored.value is None and not stored.stale:  # No epoch of that run has ended.
            stored = None
        function: Any = options.metric
        name = options.monitor or (stored.metric if stored else None)
        if isinstance(function, str):
            check_choice("`metric`", function, registered)
            function, name = registered[function], name or function
        self._is_named = bool(name)
        has_validation = options.validation_data is not None
        self.name: str = name or ("val_loss" if has_validation and function is None else "epoch_loss")
        if function is None and self.name not in _LOSSES:
            function = registered.get(self.name)
        self._function = None if function is None else bind_dict(function, _METRIC_KEYS, "`metric`")
        if function is None and not self.name.startswith("val_"):
            check_choice("`monitor`", self.name, [*_LOSSES, "val_<metric>", *registered])
        if function is None and self.name != "epoch_loss" and not has_validation:
            raise InputError(
                f"`monitor` is {self.name!r}, but there is no `validation_data`. Give some, or monitor "
                "`epoch_loss`."
            )

        self._direction = None if options.monitor_mode is None else options.monitor_mode == "max"
        if self._direction is None and stored:
            self._direction = stored.greater_is_better
        for word in (name if function else self.name, options.metric, function and name_of(function)):
            if self._direction is None and isinstance(word, str):
                self._direction = direction_of(word)
        self._stored = stored
        self._is_defined = stored is not None
        self._has_mode = options.monitor_mode is not None
        self.is_computed = function is not None
        self.needs_function = self.is_computed
        """True if a resume needs the function, because the monitor's name alone gives another value."""

    @property
    def loss_metric(self) -> str | None:
        """The name that `val_<metric>` asks for among the loss's own metrics."""
        return None if self._function or self.name in _LOSSES else self.name.removeprefix("val_")

    def check_reported(self, names: Collection[str]) -> None:
        if self.loss_metric not in names:
            raise InputError(
                f"`monitor` is {self.name!r}, but in validation the loss reports these metrics: "
                f"{quoted(names)}. Return `(loss, {{{self.loss_metric!r}: value}})`, or name another."
            )

    def best_to_continue(self, source: Checkpoint, *, has_epochs_left: bool, is_required: bool) -> Best:
        """Return the best with which a run goes on, or refuse a monitor that cannot continue the stored one.

        If a function gave that best and is left out, the best starts anew, unless it `is_required`.
        """
        best, wanted = self._stored, self.no_best_yet()
        if best is None:
            return wanted
        is_rising_loss = best.greater_is_better and not (self.loss_metric or self._has_mode)
        needs_function = source.trainer_state(FIT).get("needs_metric", is_rising_loss)  # Not in format 1
        starts_anew = has_epochs_left and needs_function and not self.is_computed
        if starts_anew:
            problem = f"{source.path} monitored the value of a function"
            if is_required:
                raise InputError(f"{problem}. Give it as `metric` again.")
            log.warning("%s, but there is no `metric` now, so the best starts anew.", problem)
        if not best.measures_like(wanted):
            saved, now = (f"`{x.metric}` ({'max' if x.greater_is_better else 'min'})" for x in (best, wanted))
            raise InputError(
                f"{source.path} monitored {saved}, but `monitor` is {now}. Give the same one, or none."
            )
        if starts_anew and not self._has_mode:
            self._direction = direction_of(self.name)
        return self.no_best_yet() if starts_anew else best

    def no_best_yet(self) -> Best:
        """Return the best to start from. A function's value falls unless some name says that it rises."""
        direction = bool(self._direction) if self._function else self._direction
        return Best.of(_LOSSES.get(self.name, self.name), direction)

    def value(self, epoch: Context) -> float | None:
        """Return an epoch's value. The first one may define the monitor's name and direction."""
        if self._function:
            value = self._function(epoch)
        elif name := self.loss_metric:
            if epoch["validation_batches"]:
                self.check_reported(epoch["val_metrics"])
            value = epoch["val_metrics"].get(name)
        else:
            value = epoch[_LOSSES[self.name]]
        if value is not None and not is_scalar(value):
            raise InputError(
                f"`metric` must return a number, but in epoch {epoch['epoch']} it gave {describe(value)}."
            )
        numbers = {name: epoch[name] for name in ("epoch_loss", "val_loss")} | epoch["metrics"]
        numbers |= {f"val_{name}": number for name, number in epoch["val_metrics"].items()}
        if value is not None and not self._is_defined:
            self._define(value, numbers)
        self.needs_function = self.is_computed and numbers.get(self.name) is not value
        return None if value is None else float(value)

    def _define(self, value: Any, numbers: Mapping[str, Any]) -> None:
        """Take the name and the direction of one of the epoch's numbers, if the function hands that back."""
        self._is_defined = True
        name = next((name for name in numbers if numbers[name] is value), None)
        if self._function and name:
            self.name = self.name if self._is_named else name
            self._direction = direction_of(name) if self._direction is None else self._direction
        if self._direction is None:
            end = "highest" if self.no_best_yet().greater_is_better else "lowest"
            log.warning(
                "No name says whether the monitor is to rise or to fall, so its %s value counts as the best. "
                "Set `monitor_mode` to 'min' or 'max'.",
                end,
            )
