"""The steps of a run over a plain iterable, and its place in it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from unified_trainer.data.order import Position
from unified_trainer.dataflow import ambient
from unified_trainer.dataflow.loss import Call
from unified_trainer.dataflow.source import Pass, Source
from unified_trainer.engine.protocol import Draw, PassEnd
from unified_trainer.errors import Origin


class Passes:
    """A position's `row` counts the batches of its epoch, and its `state` says how to replay them.

    A step has `accumulation` batches, or what is left of its pass. `convert` gives a batch to a framework, up
    to `ahead` batches early. Nothing is read ahead from an iterator that has a state, or from the next pass.
    """

    def __init__(
        self,
        source: Source,
        convert: Callable[[Any], Any] | None = None,
        *,
        accumulation: int = 1,
        ahead: int = 0,
    ) -> None:
        self.source = source
        self._convert, self._accumulation, self._ahead = convert, accumulation, ahead
        self._open: Pass | None = None

    def one(self, position: Position) -> Iterator[Draw | PassEnd]:
        """The rest of the position's pass, and then its end."""
        source, epoch, used = self.source, position.epoch, position.row
        saved = position.state or {}
        replay = {key: saved.get(key, now) for key, now in self._replay().items()}
        self._open = source.open(epoch, used=used, saved=position.state)
        calls = (
            (source.split.call(batch, origin, self._convert), origin) for batch, origin in self._open.batches
        )
        ready = ahead_of(calls, self._ahead) if self._ahead and not self._open.is_stateful else calls
        for first, origin in ready:
            batches, weight = [first], first.size
            for call, _ in itertools.islice(ready, self._accumulation - 1):
                batches.append(call)
                weight += call.size
            used += len(batches)
            yield Draw(batches, weight or 1, Position(epoch, used, replay), False, origin)
        yield PassEnd(Position(epoch + 1), is_empty=not used)

    @property
    def is_limited_to_nothing(self) -> bool:
        """Whether `limit` was 0 for the latest pass."""
        return self._open is not None and self._open.limit == 0

    def _replay(self) -> dict[str, Any]:
        return {"random": ambient.capture(self.source.data), "taken": self.source.taken}

    def pinned(self, position: Position) -> Position:
        """The position of the latest draw or end of a pass, with all that another process needs."""
        if self._open is None:
            return position
        state = dict(position.state) if position.row else self._replay()
        if self._open.is_stateful and (position.row or self.source.is_one_shot):
            iterator: Any = self._open.iterator
            state |= {"iterator": iterator.get_state(), "random_now": ambient.capture(self.source.data)}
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
