"""Training rows from weighted sources, each of which repeats when it is spent.

The order is a stored format.
"""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from unified_trainer.data.feed import Feed, Place, sha256_of_rows, step_batch_of
from unified_trainer.data.order import Position, rows_at
from unified_trainer.data.packing.bins import Segment, batch_of
from unified_trainer.data.packing.windows import Counts, TokenRows
from unified_trainer.data.stream import START, Stream
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import StepBatch
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.prefetch import prefetch

log = logging.getLogger(__name__)

Rows = list[list[Segment]]


class Ingredient(NamedTuple):
    name: str
    weight: float
    rows: TokenRows | Stream

    @property
    def sample(self) -> TokenRows:
        return self.rows.first if isinstance(self.rows, Stream) else self.rows


class MixedFeed(Feed):
    """A position's `row` counts the rows of all sources. Its `state` has, for each source, the rows that a
    parent run had taken, or a stream's state. So only a stream has to be read to find a step's rows."""

    def __init__(
        self,
        sources: Sequence[Ingredient],
        seed: int,
        batch_size: int,
        micro_batch_size: int,
        assignment: DeviceAssignment = SINGLE_DEVICE,
    ) -> None:
        self._sources, self._seed, self._batch_size = sources, seed, batch_size
        self._parts, self._micro = assignment.micro_batches(batch_size, micro_batch_size)
        self._seq_len, self._isolated = sources[0].sample.seq_len, any(one.rows.isolated for one in sources)
        # A weight is a share of tokens, so a source whose rows hold more padding gets more rows.
        rates = [Fraction(str(one.weight)) * len(one.sample) / one.sample.counts.places for one in sources]
        self._shares = [rate / sum(rates[at:]) for at, rate in enumerate(rates)]
        self._coming: dict[int, Rows] = {}
        self._dropped: Counter[str] = Counter()

    @property
    def identity(self) -> str:
        total = sum(Fraction(str(one.weight)) for one in self._sources)
        return " + ".join(
            f"{Fraction(str(one.weight)) / total} x {one.rows.identity}" for one in self._sources
        )

    def summary(self) -> str:
        total, parts = sum(one.weight for one in self._sources), []
        for source, rows in zip(self._sources, self.taken(10**9), strict=True):
            per_step, sample = rows / 10**9 * self._batch_size, source.sample
            size = (
                f"{sample.counts.tokens:,} tokens, {len(sample) / max(per_step, 1e-9):,.0f} steps in an epoch"
            )
            examples = f"about {per_step * sample.counts.documents / len(sample):,.1f} examples in a step"
            parts.append(
                f"{source.name}: {source.weight / total:.0%}, "
                f"{size if sample is source.rows else 'a stream'}, {examples}"
            )
        return "; ".join(parts)

    def taken(self, rows: int) -> list[int]:
        """Of so many rows, each source takes its share of what those before it leave."""
        counts = []
        for share in self._shares:
            counts.append(math.floor(rows * share + Fraction(1, 2)))
            rows -= counts[-1]
        return counts

    def after(self, position: Position, steps: int) -> Position:
        if steps and any(isinstance(one.rows, Stream) for one in self._sources):
            return next(itertools.islice(self._walk(position), steps - 1, None))[1]
        return Position(0, position.row + steps * self._batch_size, position.state)

    def steps_until(self, position: Position, epoch: int) -> int:
        raise InputError("A mixture or a stream has no epochs. Set `training.max_steps`.")

    def step_batches(self, position: Position) -> Iterator[StepBatch]:
        return prefetch(self._draws(position))

    def _draws(self, position: Position) -> Iterator[StepBatch]:
        """One step ahead of its draws, so that a save need not open a stream again to hash the next batch."""
        for (rows, end), (coming, _) in itertools.pairwise(self._walk(position, reports=True)):
            self._coming[end.row] = coming
            self._coming.pop(end.row - 8 * self._batch_size, None)
            parts = (rows[part] for part in self._parts)
            yield step_batch_of(
                [batch_of(part, self._micro, self._seq_len, isolated=self._isolated) for part in parts], end
            )

    def next_batch_sha256(self, position: Position) -> str:
        rows = self._coming.get(position.row) or next(self._walk(position))[0]
        return sha256_of_rows(rows, self._batch_size, self._seq_len)

    def places(self, position: Position) -> dict[str, Place]:
        places = {}
        for source, state, taken in zip(
            self._sources, self._states(position), self.taken(position.row), strict=True
        ):
            own = (
                Position(state["epoch"], 0, state)
                if isinstance(source.rows, Stream)
                else Position(*divmod(state + taken, len(source.rows)))
            )
            places[source.name] = source.rows.identity, own
        return places

    def going_on_from(self, places: Mapping[str, Position]) -> Position | None:
        if self.identity in places:
            return places[self.identity]
        states = self._states(Position())
        for at, (_, _, rows) in enumerate(self._sources):
            if own := places.get(rows.identity):
                states[at] = own.state if isinstance(rows, Stream) else own.epoch * len(rows) + own.row
        return Position(0, 0, states) if any(one.rows.identity in places for one in self._sources) else None

    def _states(self, position: Position) -> list[Any]:
        return list(position.state or (START if isinstance(one.rows, Stream) else 0 for one in self._sources))

    def _walk(self, position: Position, *, reports: bool = False) -> Iterator[tuple[Rows, Position]]:
        """Each step's rows, and the position after it."""
        states, before = self._states(position), self.taken(position.row)
        streams = {
            at: one.rows.rows(states[at], self._report if reports else None)
            for at, one in enumerate(self._sources)
            if isinstance(one.rows, Stream)
        }
        for end in itertools.count(position.row + self._batch_size, self._batch_size):
            rows, after = [], self.taken(end)
            for at, (_, _, source) in enumerate(self._sources):
                if isinstance(source, Stream):
                    for pieces, state in itertools.islice(streams[at], after[at] - before[at]):
                        rows.append(pieces)
                        states[at] = state
                else:
                    rows += self._indexed(source, states[at] + before[at], states[at] + after[at])
            yield rows, Position(0, end, list(states))
            before = after

    def _indexed(self, source: TokenRows, start: int, end: int) -> Rows:
        rows: Rows = []
        while start < end:
            epoch, place = divmod(start, len(source))
            count = min(end - start, len(source) - place)
            rows += source.pieces(rows_at(place, place + count, len(source), self._seed, epoch))
            start += count
        return rows

    def _report(self, counts: Counts) -> None:
        """Each time that the number has doubled."""
        before = self._dropped.total()
        self._dropped += counts.dropped + Counter({"cut short": counts.cut["short"]})
        if self._dropped.total().bit_length() > before.bit_length():
            log.warning("Streams have dropped or cut so far: %s.", in_words(self._dropped))


def in_words(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
