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
from unified_trainer.data.packing.bins import Segment, collate_rows
from unified_trainer.data.packing.windows import TokenRows
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import NO_TARGET, Batch, StepBatch
from unified_trainer.utils.prefetch import prefetch


class Feed(Protocol):
    """The training data of a config's run."""

    @property
    def identity(self) -> str:
        """A text that differs for other data."""

    def summary(self) -> str: ...

    def after(self, position: Position, steps: int) -> Position: ...

    def steps_until(self, position: Position, epochs: float) -> int:
        """Return the steps until so many epochs are done, or a negative number if that is past."""

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        """Yield the batch of each step from `position` on, through endless epochs."""

    def next_batch_sha256(self, position: Position) -> str:
        """Return the next batch's hash, by which a resume proves that it reads what an unbroken run would."""

    def source_positions(self, position: Position) -> dict[str, tuple[str, Position]]:
        """Return the identity and the position of each source of a mixture, by name."""
        return {}

    def branch_position(self, positions: Mapping[str, Position]) -> Position | None:
        """Return where a branch starts, given its parent's positions by identity, or None if none applies."""
        return positions.get(self.identity)


@dataclass(eq=False)
class RowOrder:
    """The rows of each step. An epoch takes the first `used` of a new permutation of `count` rows."""

    count: int
    used: int
    seed: int
    batch_size: int

    def after(self, position: Position, steps: int) -> Position:
        return position.after(steps, self.used, self.batch_size)

    def steps_until(self, position: Position, epochs: float) -> int:
        return position.steps_until(epochs, self.used, self.batch_size)

    def rows(self, position: Position) -> NDArray[np.int64]:
        """Return the rows of the batch that starts at `position`. An epoch's last batch may have fewer."""
        end = min(position.row + self.batch_size, self.used)
        return rows_at(position.row, end, self.count, self.seed, position.epoch)

    def walk(self, position: Position) -> Iterator[tuple[Position, Position]]:
        """Yield the positions at which each step starts and ends."""
        while True:
            end = self.after(position, 1)
            yield position, end
            position = end


class ShuffledFeed(RowOrder, Feed):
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
        super().__init__(len(windows), len(windows), seed, batch_size)
        self._micro_batches, self._micro_batch_size = assignment.micro_batches(batch_size, micro_batch_size)

    @property
    def identity(self) -> str:
        return self.windows.identity

    def summary(self) -> str:
        counts = self.windows.counts
        steps = self.steps_until(Position(), 1)
        size = f"{counts.tokens:,} tokens"
        if counts.documents > 1:
            size += f" in {counts.documents:,} examples, about {counts.documents / steps:,.1f} in a step"
        return f"{size}, {steps} steps in an epoch"

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        batches = itertools.starmap(self._step_batch, self.walk(position))
        # Small batches are prefetched in groups, since passing one between threads costs more than making it.
        count = min(16, 1 + 2**18 // (self.batch_size * self.windows.seq_len))
        with closing(prefetch(list(itertools.islice(batches, count)) for _ in itertools.count())) as groups:
            for group in groups:
                yield from group

    def _step_batch(self, position: Position, following: Position) -> StepBatch:
        rows = self.rows(position)
        batches = [self.windows.batch(rows[span], self._micro_batch_size) for span in self._micro_batches]
        return make_step_batch(batches, following, ends_epoch=following.epoch > position.epoch)

    def next_batch_sha256(self, position: Position) -> str:
        rows = self.windows.segments(self.rows(position))
        return sha256_of_rows(rows, self.batch_size, self.windows.seq_len)


def make_step_batch(batches: list[Batch], position: Position, *, ends_epoch: bool = False) -> StepBatch:
    targets = sum(int(np.count_nonzero(batch["labels"] != NO_TARGET)) for batch in batches)
    return StepBatch(batches, targets, position, ends_epoch)


def sha256_of_rows(rows: Sequence[list[Segment]], batch_size: int, seq_len: int) -> str:
    batch = collate_rows(rows, batch_size, seq_len, isolated=False)
    return hashlib.sha256(np.stack([batch["input_ids"], batch["labels"]]).astype("<i4").tobytes()).hexdigest()
