"""A user's functions that `fit` calls at its events."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unified_trainer.schema.checking import check_value
from unified_trainer.schema.types import Flag, StrictCount, is_number
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.user_code import Context, bind_dict

_STEP = ("epoch", "step", "args", "kwargs")
_BATCH = ("epoch", "batch_index", "loss", "loss_value", "metrics")
_LOSSES = ("batches", "epoch_loss", "val_loss", "validation_batches")
_ROW = (*_LOSSES, "monitor_value", "improved", "stale_epochs")

EVENTS = {
    "before_fit": ("epochs", "start_epoch", "resume_from", "best_metric", "dataset_size", "validation_size"),
    "before_epoch": ("epoch",),
    "before_step": _STEP,
    "after_backward": (*_STEP, "loss", "grads"),
    "after_step": (*_STEP, "loss", "grads", "grad_norm"),
    "after_batch": _BATCH,
    "before_validation": ("epoch", "monitor_name"),
    "after_validation_batch": _BATCH,
    "after_validation": ("epoch", "val_loss", "validation_batches"),
    "checkpoint": ("epoch", "path", "monitor_value", "improved"),
    "after_epoch": ("epoch", *_ROW, "metrics", "val_metrics", "best_metric", "checkpoint_saved"),
    "after_fit": ("report", "best_metric", "stopped_early"),
}
"""The events in their order, each with the keys of its dict besides `model`."""


@dataclass
class _Hook:
    call: Callable[[Context], Any]
    priority: float
    every: int
    once: bool
    when: Callable[[Context], Any] | None
    occurrences: int = 0
    is_spent: bool = False

    def fire(self, context: Context) -> None:
        is_due = self.occurrences % self.every == 0
        self.occurrences += 1
        if is_due and not self.is_spent and (self.when is None or self.when(context)):
            self.is_spent = self.once
            self.call(context)


class Hooks(dict[str, list[_Hook]]):
    """The hooks of each event, by priority. An event without a hook has no entry."""

    def add(
        self, event: str, fn: Any, priority: Any = 0, every: Any = None, once: Any = False, when: Any = None
    ) -> None:
        if not is_number(priority):
            raise InputError(f"A hook's `priority` is {priority!r}. Give a number: the lowest runs first.")
        check_value("every", every, StrictCount | None)
        check_value("once", once, Flag)
        keys = ("model", *EVENTS[event])
        call = bind_dict(fn, keys, f"The hook for `{event}`")
        when = None if when is None else bind_dict(when, keys, "A hook's `when`")
        hooks = [*self.get(event, ()), _Hook(call, priority, every or 1, once, when)]
        self[event] = sorted(hooks, key=lambda hook: hook.priority)

    def copy(self) -> "Hooks":
        return Hooks({event: list(map(copy.copy, hooks)) for event, hooks in self.items()})
