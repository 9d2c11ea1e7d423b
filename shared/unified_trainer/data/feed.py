"""The training rows of each step."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.order import Position, rows_at
from unified_trainer.data.packing.bins import Segment, batch_of
from unified_trainer.data.packing.windows import TokenRows
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import NO_TARGET, Batch, StepBatch
from unified_trainer.utils.prefetch import prefetch

Place = tuple[str, Position]
"""The identity of a source, and where it stands."""


class Feed(Protocol):
    """The training data of a config's run."""

    @property
    def identity(self) -> str:
        """Differs for other data."""

    def summary(self) -> str: ...

    def after(self, position: Position, steps: int) -> Position: ...

    def steps_until(self, position: Position, epoch: int) -> int: ...

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        """Endless epochs."""

    def next_batch_sha256(self, position: Position) -> str:
        """Lets a resume prove that it would read what an unbroken run would."""

    def places(self, position: Position) -> dict[str, Place]:
        """Of each source of a mixture, by name."""
        return {}

    def going_on_from(self, places: Mapping[str, Position]) -> Position | None:
        """For a branch, whose parent has these places by identity. None if it shares no source with it."""
        return places.get(self.identity)


@dataclass(frozen=True)
class RowOrder:
    """Which of `count` rows each step has. An epoch is the first `used` of an order of its own."""

    count: int
    used: int
    seed: int
    batch_size: int

    def after(self, position: Position, steps: int) -> Position:
        return position.after(steps, self.used, self.batch_size)

    def steps_until(self, position: Position, epoch: int) -> int:
        return position.steps_until(epoch, self.used, self.batch_size)

    def rows(self, position: Position) -> NDArray[np.int64]:
        """The rows of the batch that starts at `position`. An epoch's last batch may have fewer."""
        return rows_at(
            position.row,
            min(position.row + self.batch_size, self.used),
            self.count,
            self.seed,
            position.epoch,
        )

    def walk(self, position: Position) -> Iterator[tuple[Position, Position]]:
        """Where each step starts and ends."""
        while True:
            yield position, (position := self.after(position, 1))


class ShuffledFeed(Feed):
    """The rows of a text, of documents or of examples, for a built-in model."""

    def __init__(
        self,
        windows: TokenRows,
        seed: int,
        batch_size: int,
        micro_batch_size: int,
        assignment: DeviceAssignment = SINGLE_DEVICE,
    ) -> None:
        self.windows = windows
        self.order = RowOrder(len(windows), len(windows), seed, batch_size)
        self._parts, self._part_size = assignment.micro_batches(batch_size, micro_batch_size)

    @property
    def identity(self) -> str:
        return self.windows.identity

    def summary(self) -> str:
        counts, steps = self.windows.counts, self.steps_until(Position(), 1)
        examples = f" in {counts.documents:,} examples, about {counts.documents / steps:,.1f} in a step"
        return f"{counts.tokens:,} tokens{examples * (counts.documents > 1)}, {steps} steps in an epoch"

    def after(self, position: Position, steps: int) -> Position:
        return self.order.after(position, steps)

    def steps_until(self, position: Position, epoch: int) -> int:
        return self.order.steps_until(position, epoch)

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        """Small ones are made several at a time, since handing one over from a thread costs more than making
        it."""
        walk, count = (
            self.order.walk(position),
            min(16, 1 + 2**18 // (self.order.batch_size * self.windows.seq_len)),
        )
        groups = prefetch(
            [self._draw(*ends) for ends in itertools.islice(walk, count)] for _ in itertools.count()
        )
        with closing(groups):
            for group in groups:
                yield from group

    def _draw(self, position: Position, following: Position) -> StepBatch:
        rows = self.order.rows(position)
        batches = [self.windows.batch(rows[part], self._part_size) for part in self._parts]
        return step_batch_of(batches, following, ends_epoch=following.epoch > position.epoch)

    def next_batch_sha256(self, position: Position) -> str:
        return sha256_of_rows(
            self.windows.pieces(self.order.rows(position)), self.order.batch_size, self.windows.seq_len
        )


def step_batch_of(batches: list[Batch], position: Position, *, ends_epoch: bool = False) -> StepBatch:
    return StepBatch(
        batches,
        sum(int(np.count_nonzero(batch["labels"] != NO_TARGET)) for batch in batches),
        position,
        ends_epoch,
    )


def sha256_of_rows(rows: Sequence[list[Segment]], batch_size: int, seq_len: int) -> str:
    batch = batch_of(rows, batch_size, seq_len, isolated=False)
    return hashlib.sha256(np.stack([batch["input_ids"], batch["labels"]]).astype("<i4").tobytes()).hexdigest()
