"""The training rows of each step."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.order import Position, shuffled_rows
from unified_trainer.data.prefetch import prefetch
from unified_trainer.data.windows import Windows
from unified_trainer.engine.protocol import NO_TARGET, Draw


class Feed(Protocol):
    """The training data of a config's run."""

    @property
    def identity(self) -> str:
        """Differs for other data."""

    def summary(self) -> str: ...

    def after(self, position: Position, steps: int) -> Position: ...

    def steps_until(self, position: Position, epoch: int) -> int: ...

    def draws(self, position: Position) -> Iterator[Draw]:
        """Endless epochs."""

    def next_batch_sha256(self, position: Position) -> str:
        """Lets a resume prove that it would read what an unbroken run would."""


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
        places = np.arange(position.row, min(position.row + self.batch_size, self.used))
        return shuffled_rows(places, self.count, self.seed, position.epoch)

    def walk(self, position: Position) -> Iterator[tuple[Position, Position]]:
        """Where each step starts and ends."""
        while True:
            yield position, (position := self.after(position, 1))


class ShuffledFeed(Feed):
    """The windows of a text, for a built-in model."""

    def __init__(self, windows: Windows, seed: int, batch_size: int, micro_batch_size: int) -> None:
        self.windows = windows
        self.order = RowOrder(len(windows), len(windows), seed, batch_size)
        self._micro_batch_size = micro_batch_size

    @property
    def identity(self) -> str:
        return self.windows.identity

    def summary(self) -> str:
        return f"{len(self.windows.tokens):,} tokens, {self.steps_until(Position(), 1)} steps in an epoch"

    def after(self, position: Position, steps: int) -> Position:
        return self.order.after(position, steps)

    def steps_until(self, position: Position, epoch: int) -> int:
        return self.order.steps_until(position, epoch)

    def draws(self, position: Position) -> Iterator[Draw]:
        return prefetch(self._draw(*ends) for ends in self.order.walk(position))

    def _draw(self, position: Position, following: Position) -> Draw:
        rows, size = self.order.rows(position), self._micro_batch_size
        starts = range(0, self.order.batch_size, size)
        batches = [self.windows.batch(rows[at : at + size], size) for at in starts]
        targets = sum(int(np.count_nonzero(batch["labels"] != NO_TARGET)) for batch in batches)
        return Draw(batches, targets, following, ends_pass=following.epoch > position.epoch)

    def next_batch_sha256(self, position: Position) -> str:
        batch = self.windows.batch(self.order.rows(position), self.order.batch_size)
        return hashlib.sha256(
            np.stack([batch["input_ids"], batch["labels"]]).astype("<i4").tobytes()
        ).hexdigest()
