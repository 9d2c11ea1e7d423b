"""The steps of a run over a plain iterable, and its place in it."""

import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.source import BatchSource, Epoch
from unified_trainer.engine.protocol import EpochEnd, StepBatch
from unified_trainer.engine.user_loss import Call
from unified_trainer.utils.errors import DataflowError, Origin

_REPLAY = ("random", "taken", "opened")
_MOST_EMPTY = 1000
"""Passes in a row to which a function as `limit` may give no batch."""


class EpochFeed:
    """A position's `row` counts the batches of its epoch, and its `state` says how to replay them.

    A step has `accumulation` batches, or what is left of its pass. `convert` gives a batch to a framework, up
    to `ahead` batches early. Nothing is read ahead from an iterator that has a state, or from the next pass.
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
        self._open: Epoch | None = None
        self._empty = 0

    def one(self, position: Position) -> Iterator[StepBatch | EpochEnd]:
        """The rest of the position's pass, and then its end."""
        source, epoch, used = self.source, position.epoch, position.row
        saved = position.state or {}
        replay = source.replay_state() | {key: saved[key] for key in _REPLAY if key in saved}
        self._open = source.open(epoch, used=used, saved=position.state)
        calls = (
            (source.split.call(batch, origin, self._convert), origin) for batch, origin in self._open.batches
        )
        ready = ahead_of(calls, self._ahead) if self._ahead and not source.is_stateful else calls
        for first, origin in ready:
            batches, weight = [first], first.size
            for call, _ in itertools.islice(ready, self._accumulation - 1):
                batches.append(call)
                weight += call.size
            used += len(batches)
            yield StepBatch(batches, weight or 1, Position(epoch, used, replay), False, origin)
        self._empty = 0 if used else self._empty + 1
        yield EpochEnd(Position(epoch + 1), is_empty=not used)

    def has_run_dry(self, step: int, first_step: int) -> bool:
        """Return whether the latest pass shows that no further one will have a batch, and warn of it.

        That is an error if the run has made no step since `first_step`.
        """
        is_limited = self._open is not None and self._open.limit == 0
        if not self._empty or (is_limited and self._empty < _MOST_EMPTY):
            return False
        self.report_no_batch(step, first_step)
        return True

    def report_no_batch(self, step: int, first_step: int) -> None:
        problem = f"{self.source.name} has no batch" + f" left after step {step}" * (step > 0)
        is_limited = self._open is not None and self._open.limit == 0
        fix = "Check `limit`." if is_limited else "Give a list, or another loader that can be read again."
        if step == first_step:
            raise DataflowError(f"{problem}. {fix}")
        warnings.warn(f"{problem}, so training ends before `max_steps`. {fix}", stacklevel=2)

    def length(self) -> int | None:
        """Return the batches of the latest pass, if that is known without reading it."""
        known = (self.source.length, self._open.limit if self._open else None)
        return min((count for count in known if count is not None), default=None)

    def pinned(self, position: Position) -> Position:
        """Return the position of the latest draw or end of a pass, with all that another process needs."""
        if self._open is None:
            return position
        source = self.source
        state = dict(position.state) if position.row else source.replay_state()
        if source.is_stateful and (position.row or source.is_one_shot or source.taken):
            state |= {"iterator": source.iterator.get_state(), "random_now": global_rng.capture(source.data)}
        return replace(position, state=state)


def ahead_of(calls: Iterator[tuple[Call, Origin]], count: int) -> Iterator[tuple[Call, Origin]]:
    """The same items, made early. An error is raised where its item would have come."""
    waiting: deque[tuple[Call, Origin]] = deque()
    try:
        for item in calls:
            waiting.append(item)
            if len(waiting) > count:
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    yield from waiting
