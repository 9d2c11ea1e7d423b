"""Training rows from weighted sources, which repeat when they are spent. The order is a stored format."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from unified_trainer.data.corpus import SourceRows
from unified_trainer.data.feed import Feed, make_step_batch, sha256_of_rows
from unified_trainer.data.order import Position, rows_at
from unified_trainer.data.packing.bins import Segment, collate_rows
from unified_trainer.data.packing.windows import Counts, TokenRows
from unified_trainer.data.stream import START, Stream
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import StepBatch
from unified_trainer.utils.errors import InputError, in_words
from unified_trainer.utils.prefetch import prefetch

log = logging.getLogger(__name__)

SegmentRows = list[list[Segment]]


class MixedFeed(Feed):
    """The rows of several sources in proportion to their weights, or those of a stream.

    A position's `row` counts the rows of all sources. Its `state` has, for each source, the rows that a
    parent run had taken, or a stream's state. So only a stream has to be read to find a step's rows.
    """

    def __init__(
        self,
        sources: Sequence[SourceRows],
        seed: int,
        batch_size: int,
        micro_batch_size: int,
        assignment: DeviceAssignment = SINGLE_DEVICE,
    ) -> None:
        self._seed = seed
        self._batch_size = batch_size
        self._micro_batches, self._micro_batch_size = assignment.micro_batches(batch_size, micro_batch_size)
        self._sources = [opened.rows for opened in sources]
        self._samples = [opened.known_rows for opened in sources]
        self._names = [opened.source.name or str(index) for index, opened in enumerate(sources)]
        weights = [Fraction(str(opened.source.weight or 1)) for opened in sources]
        self._weights = [weight / sum(weights) for weight in weights]
        # A weight is a fraction of the tokens, so a source whose rows hold more padding gets more rows.
        rows_per_token = [Fraction(len(rows), rows.counts.positions) for rows in self._samples]
        rates = [weight * rows for weight, rows in zip(weights, rows_per_token, strict=True)]
        self._fractions = [rate / sum(rates[index:]) for index, rate in enumerate(rates)]
        self._seq_len = self._samples[0].seq_len
        self._upcoming: dict[int, SegmentRows] = {}
        self._dropped: Counter[str] = Counter()

    @property
    def identity(self) -> str:
        weighted = zip(self._weights, self._sources, strict=True)
        return " + ".join(f"{weight} x {source.identity}" for weight, source in weighted)

    def summary(self) -> str:
        lines = []
        for index, rows in enumerate(self._rows_taken(10**9)):
            sample = self._samples[index]
            per_step = rows / 10**9 * self._batch_size
            steps = len(sample) / max(per_step, 1e-9)
            size = f"{sample.counts.tokens:,} tokens, {steps:,.0f} steps in an epoch"
            if isinstance(self._sources[index], Stream):
                size = "a stream"
            examples = f"about {per_step * sample.counts.documents / len(sample):,.1f} examples in a step"
            lines.append(f"{self._names[index]}: {float(self._weights[index]):.0%}, {size}, {examples}")
        return "; ".join(lines)

    def after(self, position: Position, steps: int) -> Position:
        if steps and any(isinstance(source, Stream) for source in self._sources):
            return next(itertools.islice(self._walk(position), steps - 1, None))[1]
        return Position(0, position.row + steps * self._batch_size, position.state)

    def steps_until(self, position: Position, epochs: float) -> int:
        raise InputError(
            "A mixture or a stream has no epochs. Set `training.max_steps`, not `training.epochs`."
        )

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        return prefetch(self._step_batches(position))

    def _step_batches(self, position: Position) -> Iterator[StepBatch]:
        """Yield batches while reading one step ahead, so that a save can hash the next without a stream."""
        isolated = any(source.isolated for source in self._sources)
        for (rows, end), (upcoming, _) in itertools.pairwise(self._walk(position, warns=True)):
            self._upcoming[end.row] = upcoming
            self._upcoming.pop(end.row - 8 * self._batch_size, None)
            batches = [
                collate_rows(rows[span], self._micro_batch_size, self._seq_len, isolated=isolated)
                for span in self._micro_batches
            ]
            yield make_step_batch(batches, end)

    def next_batch_sha256(self, position: Position) -> str:
        rows = self._upcoming.get(position.row) or next(self._walk(position))[0]
        return sha256_of_rows(rows, self._batch_size, self._seq_len)

    def source_positions(self, position: Position) -> dict[str, tuple[str, Position]]:
        positions = {}
        taken = self._rows_taken(position.row)
        states = self._states(position)
        for name, source, state, rows in zip(self._names, self._sources, states, taken, strict=True):
            if isinstance(source, Stream):
                positions[name] = source.identity, Position(state["epoch"], 0, state)
            else:
                positions[name] = source.identity, Position(*divmod(state + rows, len(source)))
        return positions

    def branch_position(self, positions: Mapping[str, Position]) -> Position | None:
        if self.identity in positions:
            return positions[self.identity]
        if not any(source.identity in positions for source in self._sources):
            return None
        states = self._states(Position())
        for index, source in enumerate(self._sources):
            if start := positions.get(source.identity):
                states[index] = (
                    start.state if isinstance(source, Stream) else start.epoch * len(source) + start.row
                )
        return Position(0, 0, states)

    def _rows_taken(self, total: int) -> list[int]:
        """Divide a number of rows among the sources. Each takes its fraction of what earlier ones leave."""
        counts = []
        for fraction in self._fractions:
            counts.append(math.floor(total * fraction + Fraction(1, 2)))
            total -= counts[-1]
        return counts

    def _states(self, position: Position) -> list[Any]:
        fresh = [START if isinstance(source, Stream) else 0 for source in self._sources]
        return list(position.state or fresh)

    def _walk(self, position: Position, *, warns: bool = False) -> Iterator[tuple[SegmentRows, Position]]:
        """Yield each step's rows, and the position after it."""
        states = self._states(position)
        before = self._rows_taken(position.row)
        streams = {
            index: source.rows(states[index], self._warn_of_dropped if warns else None)
            for index, source in enumerate(self._sources)
            if isinstance(source, Stream)
        }
        for end in itertools.count(position.row + self._batch_size, self._batch_size):
            rows = []
            after = self._rows_taken(end)
            for index, source in enumerate(self._sources):
                if isinstance(source, Stream):
                    for segments, state in itertools.islice(streams[index], after[index] - before[index]):
                        rows.append(segments)
                        states[index] = state
                else:
                    start = states[index]
                    rows += self._read_rows(source, start + before[index], start + after[index])
            yield rows, Position(0, end, list(states))
            before = after

    def _read_rows(self, source: TokenRows, start: int, end: int) -> SegmentRows:
        """Return a source's rows from `start` to `end`, counted through its shuffled epochs."""
        rows: SegmentRows = []
        while start < end:
            epoch, first = divmod(start, len(source))
            count = min(end - start, len(source) - first)
            rows += source.segments(rows_at(first, first + count, len(source), self._seed, epoch))
            start += count
        return rows

    def _warn_of_dropped(self, counts: Counts) -> None:
        """Log what streams have dropped or cut, each time that the number has doubled."""
        before = self._dropped.total()
        self._dropped += counts.dropped + Counter({"cut short": counts.cut["short"]})
        if self._dropped.total().bit_length() > before.bit_length():
            log.warning("Streams have dropped or cut so far: %s.", in_words(self._dropped))
