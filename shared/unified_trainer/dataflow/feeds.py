"""The feed and the validation data of a config's run with a user's model."""

import math
from collections.abc import Iterator
from dataclasses import replace

from unified_trainer.data.feed import Feed, RowOrder
from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.epochs import EpochFeed
from unified_trainer.dataflow.rows import Rows
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.dataflow.split import SplitOptions
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import EpochEnd, StepBatch
from unified_trainer.utils.errors import DataflowError, InputError, Origin, locate
from unified_trainer.utils.seeds import derive_seed


class RowFeed(Feed):
    """Shuffled as a text's rows are. No row can be given a weight of zero, so a last batch stays short."""

    def __init__(
        self,
        rows: Rows,
        split: SplitOptions,
        seed: int,
        batch_size: int,
        micro_batch_size: int,
        assignment: DeviceAssignment = SINGLE_DEVICE,
    ) -> None:
        self._rows, self._split, self._micro_batch_size = rows, split, micro_batch_size
        self._seed, self._assignment = seed, assignment
        used = rows.count if split.fixed_limit is None else min(rows.count, split.fixed_limit * batch_size)
        if not used:
            raise InputError("There is no row to train on. Check the data function, and `limit`.")
        self._order = RowOrder(rows.count, used, seed, batch_size)

    @property
    def identity(self) -> str:
        return self._rows.identity or f"{self._rows.count} rows"

    def summary(self) -> str:
        return f"{self._rows.count:,} rows, {self.steps_until(Position(), 1)} steps in an epoch"

    def after(self, position: Position, steps: int) -> Position:
        return self._order.after(position, steps)

    def steps_until(self, position: Position, epoch: int) -> int:
        return self._order.steps_until(position, epoch)

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        if position.state:
            global_rng.restore(position.state["random"], None)
        assignment, is_random = (
            self._assignment,
            self._split.runs_code or not self._rows.is_fixed,
        )  # It may augment.
        is_alone = assignment.local == assignment.devices
        for start, end in self._order.walk(position):
            rows, origin = (
                self._order.rows(start),
                Origin("train", start.epoch, start.row // self._order.batch_size),
            )
            parts, size = assignment.micro_batches(len(rows), self._micro_batch_size)
            own = [rows[part] for part in parts if part.start < len(rows)]
            if is_random and not is_alone:  # Only rank 0's state would be saved.
                global_rng.seed(
                    derive_seed(self._seed, "data", start.epoch, start.row, assignment.first) >> 32
                )
            try:
                batches = [self._rows.take(numbers) for numbers in own or [rows[:size]]]
            except Exception as error:
                locate(error, origin)
                raise
            calls = [self._split.call(batch, origin) for batch in batches]
            if is_random and is_alone:
                end = replace(end, state={"random": global_rng.capture(None)})
            weight = sum(call.size for call in calls) if is_alone else len(rows) if own else math.inf
            yield StepBatch(calls, weight or 1, end, end.epoch > start.epoch, origin)

    def next_batch_sha256(self, position: Position) -> str:
        return self._rows.sha256(self._order.rows(position))


class BatchFeed(Feed):
    """A user's ready batches, in their order."""

    def __init__(self, source: BatchSource) -> None:
        self._passes = EpochFeed(source)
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

    def steps_until(self, position: Position, epoch: int) -> int:
        if not self._length:
            raise InputError("The data function's batches have no length. Set `training.max_steps`.")
        return position.steps_until(epoch, self._length, 1)

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        """One batch behind the source, so that a draw can say whether it ends its pass."""
        while True:
            held = None
            for item in self._passes.one(position):
                position = self._passes.pinned(item.position)
                if isinstance(item, EpochEnd):
                    if held is None:
                        raise DataflowError(
                            f"{self._passes.source.name} has no batch in epoch {position.epoch - 1}."
                        )
                    yield replace(held, position=position, ends_epoch=True)
                else:
                    if held:
                        yield held
                    held = replace(item, position=position)
            position = Position(position.epoch)

    def next_batch_sha256(self, position: Position) -> str:
        return ""  # It cannot be read without being used up.
