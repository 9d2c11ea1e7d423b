"""The training rows of each step."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.order import Position, shuffled_rows
from unified_trainer.data.windows import Windows
from unified_trainer.engine.protocol import NO_TARGET, Draw


@dataclass(frozen=True)
class ShuffledFeed:
    """Endless epochs over the rows, each in an order of its own."""

    windows: Windows
    seed: int
    batch_size: int
    micro_batch_size: int

    def after(self, position: Position, steps: int) -> Position:
        return position.after(steps, len(self.windows), self.batch_size)

    def steps_until(self, position: Position, epoch: int) -> int:
        return position.steps_until(epoch, len(self.windows), self.batch_size)

    def rows(self, position: Position) -> NDArray[np.int64]:
        """The rows of the batch that starts at `position`. An epoch's last batch may have fewer."""
        places = np.arange(position.row, min(position.row + self.batch_size, len(self.windows)))
        return shuffled_rows(places, len(self.windows), self.seed, position.epoch)

    def draw(self, position: Position) -> Draw:
        rows, size = self.rows(position), self.micro_batch_size
        batches = [self.windows.batch(rows[at : at + size], size) for at in range(0, self.batch_size, size)]
        targets = sum(int(np.count_nonzero(batch["labels"] != NO_TARGET)) for batch in batches)
        following = self.after(position, 1)
        return Draw(batches, targets, following, ends_pass=following.epoch > position.epoch)

    def draws(self, position: Position) -> Iterator[Draw]:
        while True:
            draw = self.draw(position)
            position = draw.position
            yield draw

    def next_batch_sha256(self, position: Position) -> str:
        """Lets a resume prove that it would read what an unbroken run would."""
        batch = self.windows.batch(self.rows(position), self.batch_size)
        return hashlib.sha256(
            np.stack([batch["input_ids"], batch["labels"]]).astype("<i4").tobytes()
        ).hexdigest()
