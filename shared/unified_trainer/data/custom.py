"""The feed and the validation data of a config's run with a user's model."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from unified_trainer.data.feed import Feed, RowOrder
from unified_trainer.data.order import Position
from unified_trainer.data.rows import Rows
from unified_trainer.dataflow import ambient
from unified_trainer.dataflow.passes import Passes
from unified_trainer.dataflow.reduce import or_nan
from unified_trainer.dataflow.source import Source
from unified_trainer.dataflow.split import Split
from unified_trainer.engine.protocol import Draw, Engine, PassEnd
from unified_trainer.errors import DataflowError, InputError, Origin, locate
from unified_trainer.loggers.base import with_metrics
from unified_trainer.loop.evaluation import tally_of
from unified_trainer.parallel.share import WHOLE, Share
from unified_trainer.seeds import derive_seed


class RowFeed(Feed):
    """Shuffled as a text's rows are. No row can be given a weight of zero, so a last batch stays short."""

    def __init__(
        self,
        rows: Rows,
        split: Split,
        seed: int,
        batch_size: int,
        micro_batch_size: int,
        share: Share = WHOLE,
    ) -> None:
        self._rows, self._split, self._micro_batch_size = rows, split, micro_batch_size
        self._seed, self._share = seed, share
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

    def draws(self, position: Position) -> Iterator[Draw]:
        if position.state:
            ambient.restore(position.state["random"], None)
        share, is_random = self._share, self._split.runs_code or not self._rows.is_fixed  # It may augment.
        is_alone = share.own == share.devices
        for start, end in self._order.walk(position):
            rows, origin = (
                self._order.rows(start),
                Origin("train", start.epoch, start.row // self._order.batch_size),
            )
            parts, size = share.parts(len(rows), self._micro_batch_size)
            own = [rows[part] for part in parts if part.start < len(rows)]
            if is_random and not is_alone:  # Only rank 0's state would be saved.
                ambient.seed(derive_seed(self._seed, "data", start.epoch, start.row, share.first) >> 32)
            try:
                batches = [self._rows.take(numbers) for numbers in own or [rows[:size]]]
            except Exception as error:
                locate(error, origin)
                raise
            calls = [self._split.call(batch, origin) for batch in batches]
            if is_random and is_alone:
                end = replace(end, state={"random": ambient.capture(None)})
            weight = sum(call.size for call in calls) if is_alone else len(rows) if own else math.inf
            yield Draw(calls, weight or 1, end, end.epoch > start.epoch, origin)

    def next_batch_sha256(self, position: Position) -> str:
        return self._rows.sha256(self._order.rows(position))


class BatchFeed(Feed):
    """A user's ready batches, in their order."""

    def __init__(self, source: Source) -> None:
        self._passes = Passes(source)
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

    def draws(self, position: Position) -> Iterator[Draw]:
        """One batch behind the source, so that a draw can say whether it ends its pass."""
        while True:
            held = None
            for item in self._passes.one(position):
                position = self._passes.pinned(item.position)
                if isinstance(item, PassEnd):
                    if held is None:
                        raise DataflowError(
                            f"{self._passes.source.name} has no batch in epoch {position.epoch - 1}."
                        )
                    yield replace(held, position=position, ends_pass=True)
                else:
                    if held:
                        yield held
                    held = replace(item, position=position)
            position = Position(position.epoch)

    def next_batch_sha256(self, position: Position) -> str:
        return ""  # It cannot be read without being used up.


class CustomValidation:
    def __init__(self, data: Rows | Source, split: Split, batch_size: int) -> None:
        self._data, self._split, self._batch_size = data, split, batch_size
        self.identity = "batches"
        if isinstance(data, Rows):
            if not data.count:
                raise InputError("There is no row to evaluate on. Give some, or no validation data.")
            self.identity = (
                data.identity or f"{data.count} rows {data.sha256(np.arange(min(data.count, 16)))}"
            )

    def metrics(self, engine: Engine, epoch: int) -> dict[str, float]:
        with ambient.undisturbed():
            tally = tally_of(self._batches(epoch), self._split, lambda call, _: engine.evaluate(call))
        if not tally.losses:
            raise DataflowError("The validation data has no batch. Check the data function, and `limit`.")
        return with_metrics({"loss": or_nan(tally.loss(self._split.reduce))}, tally.metrics())

    def _batches(self, epoch: int) -> Iterator[tuple[Any, Origin]]:
        if isinstance(self._data, Source):
            yield from self._data.open(epoch).batches
            return
        count, size = self._data.count, self._batch_size
        for index, at in enumerate(itertools.islice(range(0, count, size), self._split.fixed_limit)):
            yield self._data.take(np.arange(at, min(at + size, count))), Origin("validation", epoch, index)
