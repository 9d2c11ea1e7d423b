"""The feeds of a config's run with a user's model: one for rows, and one for ready batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from unified_trainer.data.feed import Feed, RowOrder
from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.rows import Rows
from unified_trainer.dataflow.source import BatchSource, EpochFeed
from unified_trainer.dataflow.split import SplitOptions
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import EpochEnd, StepBatch
from unified_trainer.engine.user_loss import Call
from unified_trainer.utils.errors import BatchOrigin, DataflowError, InputError, add_context
from unified_trainer.utils.seeds import derive_seed


@dataclass
class RowFeed(Feed):
    """A user's rows, shuffled as a text's are. No row can get a weight of zero, so a last batch is short."""

    rows: Rows
    split: SplitOptions
    seed: int
    batch_size: int
    micro_batch_size: int
    assignment: DeviceAssignment = SINGLE_DEVICE

    def __post_init__(self) -> None:
        count, limit = self.rows.count, self.split.fixed_limit
        used = count if limit is None else min(count, limit * self.batch_size)
        if not used:
            raise InputError("There is no row to train on. Check the data function, and `limit`.")
        self._order = RowOrder(count, used, self.seed, self.batch_size)

    @property
    def identity(self) -> str:
        return self.rows.identity or f"{self.rows.count} rows"

    def summary(self) -> str:
        return f"{self.rows.count:,} rows, {self.steps_until(Position(), 1)} steps in an epoch"

    def after(self, position: Position, steps: int) -> Position:
        return self._order.after(position, steps)

    def steps_until(self, position: Position, epochs: float) -> int:
        return self._order.steps_until(position, epochs)

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        if position.state:
            global_rng.restore(position.state["random"], None)
        assignment = self.assignment
        may_augment = self.split.runs_code or not self.rows.is_fixed
        is_alone = assignment.local == assignment.devices
        for start, end in self._order.walk(position):
            rows = self._order.rows(start)
            origin = BatchOrigin("train", start.epoch, start.row // self.batch_size)
            slices, size = assignment.micro_batches(len(rows), self.micro_batch_size)
            local = [rows[span] for span in slices if span.start < len(rows)]
            if may_augment and not is_alone:  # Only rank 0's state would be saved.
                seed = derive_seed(self.seed, "data", start.epoch, start.row, assignment.first)
                global_rng.seed(seed >> 32)
            try:
                batches = [self.rows.take(numbers) for numbers in local or [rows[:size]]]
            except Exception as error:
                add_context(error, origin)
                raise
            calls = [self.split.call(batch, origin) for batch in batches]
            if may_augment and is_alone:
                end = replace(end, state={"random": global_rng.capture(None)})
            weight = len(rows) if local else math.inf
            if is_alone:
                weight = sum(call.size for call in calls)
            yield StepBatch(calls, weight or 1, end, end.epoch > start.epoch, origin)

    def evenly_spaced_rows(self, count: int) -> Call:
        """Return one batch of up to `count` rows from all over the data, whatever the order of training."""
        numbers = np.linspace(0, self.rows.count - 1, min(count, self.rows.count)).astype(np.int64)
        return self.split.call(self.rows.take(numbers), BatchOrigin("train", 0, 0))

    def next_batch_sha256(self, position: Position) -> str:
        return self.rows.sha256(self._order.rows(position))


class BatchFeed(Feed):
    """A user's ready batches, in their order."""

    def __init__(self, source: BatchSource) -> None:
        self._epochs = EpochFeed(source)
        length, limit = source.length, source.split.fixed_limit
        self._length = length if length is None or limit is None else min(length, limit)

    @property
    def identity(self) -> str:
        return f"{self._length} batches" if self._length else "batches"

    def summary(self) -> str:
        return f"The data function gives {self.identity}, which keep their size and order"

    def after(self, position: Position, steps: int) -> Position:
        if steps:
            raise InputError("`data.skip_steps` needs rows, but the data function gives batches. Remove it.")
        return position

    def steps_until(self, position: Position, epochs: float) -> int:
        if not self._length:
            raise InputError(
                "The data function's batches have no length. Set `training.max_steps`, not `training.epochs`."
            )
        return position.steps_until(epochs, self._length, 1)

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        """Yield steps one batch behind the source, so that each can say whether it ends its epoch."""
        while True:
            held = None
            for item in self._epochs.epoch_steps(position):
                position = self._epochs.resumable_position(item.position)
                if not isinstance(item, EpochEnd):
                    if held:
                        yield held
                    held = replace(item, position=position)
                elif held:
                    yield replace(held, position=position, ends_epoch=True)
                else:
                    name = self._epochs.source.name
                    raise DataflowError(f"{name} has no batch in epoch {position.epoch - 1}.")
            position = Position(position.epoch)

    def next_batch_sha256(self, position: Position) -> str:
        return ""  # It cannot be read without being used up.
