"""The steps of a run over a plain iterable, and the run's position in it."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.source import BatchSource, Epoch
from unified_trainer.engine.protocol import EpochEnd, StepBatch
from unified_trainer.utils.errors import DataflowError

_REPLAY_KEYS = ("random", "taken", "opened")
_MAX_EMPTY_EPOCHS = 1000
"""The epochs in a row to which a function as `limit` may give no batch."""


class EpochFeed:
    """Groups a source's batches into steps, one epoch at a time.

    A position's `row` counts the batches of its epoch, and its `state` says how to replay them. A step has
    `accumulation` batches, or the rest of its epoch. `convert` moves a batch to a framework, up to `ahead`
    batches early. Nothing is read ahead from an iterator that has a state, or from the next epoch.
    """

    def __init__(
        self,
        source: BatchSource,
        convert: Callable[[Any], Any] | None = None,
        *,
        accumulation: int = 1,
        ahead: int = 0,
    ) -> None:
        self.source = source
        self._convert, self._accumulation, self._ahead = convert, accumulation, ahead
        self._epoch: Epoch | None = None
        self._empty_epochs = 0

    def epoch_steps(self, position: Position) -> Iterator[StepBatch | EpochEnd]:
        """Yield the remaining steps of the position's epoch, and then its end."""
        source, epoch, used = self.source, position.epoch, position.row
        saved = position.state or {}
        replay = source.replay_state() | {key: saved[key] for key in _REPLAY_KEYS if key in saved}
        self._epoch = source.open(epoch, used=used, saved=position.state)
        ahead = self._ahead if self._ahead and not source.is_stateful else 0
        calls = source.split.calls(self._epoch.batches, self._convert, ahead)
        for first, origin in calls:
            batches, weight = [first], first.size
            for call, _ in itertools.islice(calls, self._accumulation - 1):
                batches.append(call)
                weight += call.size
            used += len(batches)
            yield StepBatch(batches, weight or 1, Position(epoch, used, replay), False, origin)
        self._empty_epochs = 0 if used else self._empty_epochs + 1
        yield EpochEnd(Position(epoch + 1), is_empty=not used)

    def is_exhausted(self, step: int, first_step: int) -> bool:
        """Return whether the latest epoch shows that no further one will have a batch, and report that."""
        if not self._empty_epochs or (self._is_limit_zero and self._empty_epochs < _MAX_EMPTY_EPOCHS):
            return False
        self.report_no_batch(step, first_step)
        return True

    def report_no_batch(self, step: int, first_step: int) -> None:
        """Warn that the data has ended, or raise if the run has made no step since `first_step`."""
        problem = f"{self.source.name} has no batch" + (f" left after step {step}" if step else "")
        fix = "Give a list, or another loader that can be read again."
        if self._is_limit_zero:
            fix = "Check `limit`."
        if step == first_step:
            raise DataflowError(f"{problem}. {fix}")
        warnings.warn(f"{problem}, so training ends before `max_steps`. {fix}", stacklevel=2)

    @property
    def _is_limit_zero(self) -> bool:
        return self._epoch is not None and self._epoch.limit == 0

    def length(self) -> int | None:
        """Return the number of batches in the latest epoch, if that is known without reading it."""
        known = (self.source.length, self._epoch.limit if self._epoch else None)
        return min((count for count in known if count is not None), default=None)

    def resumable_position(self, position: Position) -> Position:
        """Return the latest position with the state that another process needs to resume from it."""
        if self._epoch is None:
            return position
        source = self.source
        state = dict(position.state) if position.row else source.replay_state()
        if source.is_stateful and (position.row or source.is_one_shot or source.taken):
            state |= {"iterator": source.iterator.get_state(), "random_now": global_rng.capture(source.data)}
        return replace(position, state=state)
