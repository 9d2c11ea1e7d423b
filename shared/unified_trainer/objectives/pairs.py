"""Feeds and evaluates pairs, with the scores that the reference gave them once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.feed import Feed, RowOrder, sha256_of_rows
from unified_trainer.data.order import Position
from unified_trainer.data.packing.windows import TokenRows
from unified_trainer.data.store import sha256_of_json
from unified_trainer.dataflow.reduce import LossAccumulator, nan_if_none
from unified_trainer.distributed.world import World
from unified_trainer.engine.objective import TOKEN_WEIGHTS
from unified_trainer.engine.protocol import Batch, Engine, LanguageEngine, StepBatch
from unified_trainer.evaluation.losses import merge_metrics
from unified_trainer.objectives.preferences import REFERENCE
from unified_trainer.objectives.replies import ReplyBatcher, Row, target_count

_PAIRS_AT_A_TIME = 256
"""The size of the blocks in which pairs are scored or evaluated. Each block is sorted by length."""


class Pairs:
    """A data set of pairs, with the reference's scores if the objective has a reference."""

    def __init__(self, rows: TokenRows, *, has_reference: bool) -> None:
        self.rows = rows
        self.scores = np.full((len(rows), 2), np.nan, np.float32) if has_reference else None
        """The reference's log-probability of each reply, or NaN where it has yet to be computed."""

    @property
    def key(self) -> str:
        """The name under which the scores are stored."""
        return sha256_of_json([self.rows.identity, len(self.rows)])

    def take(self, indices: NDArray[np.int64]) -> list[Row]:
        pairs = zip(indices, self.rows.segments(indices), strict=True)
        return [
            Row(pair, {}, {} if self.scores is None else {REFERENCE: self.scores[at]}) for at, pair in pairs
        ]

    def unscored(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        assert self.scores is not None
        return indices[~np.isfinite(self.scores[indices]).all(1)]

    def score(
        self,
        indices: NDArray[np.int64],
        engine: LanguageEngine,
        batcher: ReplyBatcher,
        world: World,
        advance: Callable[[int], None],
    ) -> None:
        """Compute an engine's scores of these pairs. The processes share the work and the results."""
        assert self.scores is not None
        own = []
        for at, replies in batcher.token_values(engine, self.take(indices)):
            own.append([at, *(float(values.sum(dtype=np.float64)) for values in replies)])
            advance(world.rank_info.processes)
        for at, *scores in itertools.chain.from_iterable(world.gather_values(own)):
            self.scores[indices[at]] = scores


def in_blocks(indices: NDArray[np.int64], batcher: ReplyBatcher) -> list[NDArray[np.int64]]:
    """Cut the indices of pairs into the blocks that are read together."""
    at_once = batcher.rows_per_device * batcher.assignment.devices
    size = _PAIRS_AT_A_TIME + -_PAIRS_AT_A_TIME % at_once
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class PairFeed(RowOrder, Feed):
    """Gives each step its pairs, in the run's order. A step's weight is its number of pairs."""

    def __init__(self, pairs: Pairs, seed: int, batch_size: int, batcher: ReplyBatcher) -> None:
        super().__init__(len(pairs.rows), len(pairs.rows), seed, batch_size)
        self.pairs, self.batcher = pairs, batcher

    @property
    def identity(self) -> str:
        return self.pairs.rows.identity

    def summary(self) -> str:
        tokens, steps = self.pairs.rows.counts.tokens, self.steps_until(Position(), 1)
        return f"{tokens:,} tokens in {self.count:,} pairs, {steps} steps in an epoch"

    def reached(self, position: Position, steps: int) -> NDArray[np.int64]:
        """Return the pairs that so many steps from a position train on, in the order of their first use."""
        steps = min(steps, self.steps_until(position, position.epoch + 2))  # By then it has had them all.
        starts = (start for start, _ in itertools.islice(self.walk(position), steps))
        used = np.concatenate([np.empty(0, np.int64), *map(self.rows, starts)])
        return used[np.sort(np.unique(used, return_index=True)[1])]

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        for start, end in self.walk(position):
            rows = self.pairs.take(self.rows(start))
            batches = list(self.batcher.batches(rows))
            count = sum(int(batch[TOKEN_WEIGHTS].any(1).sum()) for batch in batches)
            tokens = sum(target_count(reply) for row in rows for reply in row.replies)
            yield StepBatch(batches, count, end, ends_epoch=end.epoch > start.epoch, tokens=tokens)

    def next_batch_sha256(self, position: Position) -> str:
        rows = self.pairs.rows
        return sha256_of_rows(rows.segments(self.rows(position)), self.batch_size, rows.seq_len)


@dataclass(frozen=True)
class PairValidation:
    """Evaluates held-out pairs: the loss and the metrics of all, and the loss of each named source."""

    sources: Sequence[tuple[str | None, Pairs]]
    batcher: ReplyBatcher

    @property
    def identity(self) -> str:
        return "+".join(pairs.rows.identity for _, pairs in self.sources)

    def metrics(self, engine: Engine, epoch: int = 0) -> dict[str, float]:
        total, named = LossAccumulator(), {}
        for name, pairs in self.sources:
            outputs = [engine.evaluate(batch) for batch in self._batches(pairs)]
            for output in outputs:
                total.add(output)
            if name:
                named[f"{name}_loss"] = nan_if_none(LossAccumulator(outputs).loss())
        return merge_metrics({"loss": nan_if_none(total.loss())} | named, total.metrics())

    def _batches(self, pairs: Pairs) -> Iterator[Batch]:
        for block in in_blocks(np.arange(len(pairs.rows)), self.batcher):
            yield from self.batcher.batches(pairs.take(block))
