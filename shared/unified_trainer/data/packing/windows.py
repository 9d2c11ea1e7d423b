"""Rows of tokens that can be taken in any order, and the simplest kind: consecutive windows."""

import bisect
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.packing.bins import Segment, collate_rows
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import Batch


@dataclass(frozen=True)
class Counts:
    """The sizes of what is trained on, and what was lost on the way."""

    documents: int = 0
    tokens: int = 0
    targets: int = 0
    positions: int = 0
    """The positions in the rows that are no padding."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of dropped records and examples, by reason."""
    cut: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, vars(self).values(), vars(other).values()))


class TokenRows:
    """Rows of `seq_len` positions that can be read by index."""

    seq_len: int
    identity: str
    """A text that differs for other rows."""
    isolated: bool
    """True if a batch says where its documents are."""
    counts: Counts

    def __len__(self) -> int:
        raise NotImplementedError

    def segments(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        raise NotImplementedError

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """Return the given rows, filled up to `size` with rows that have no targets."""
        return collate_rows(self.segments(rows), size, self.seq_len, isolated=self.isolated)

    def in_order(self, batch_size: int, assignment: DeviceAssignment = SINGLE_DEVICE) -> Iterator[Batch]:
        spans, size = assignment.micro_batches(len(self), batch_size)
        return (self.batch(np.arange(span.start, span.stop), size) for span in spans)


@dataclass(eq=False)
class Windows(TokenRows):
    """Consecutive windows of a text, with a short last one. Each token but the first is a target once."""

    tokens: NDArray[Any]
    seq_len: int
    identity: str
    check: Callable[[], None] = lambda: None
    documents: int = 1
    dropped: Counter[str] = field(default_factory=Counter)
    isolated = False

    def __post_init__(self) -> None:
        self.tokens = np.asarray(self.tokens)
        targets = max(0, len(self.tokens) - 1)
        self.counts = Counts(self.documents, len(self.tokens), targets, targets, self.dropped)

    def __len__(self) -> int:
        return -(-self.counts.targets // self.seq_len)

    def segments(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        self.check()
        starts = (rows * self.seq_len).tolist()
        return [[Segment(self.tokens[start : start + self.seq_len + 1])] for start in starts]

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """Return the given rows, in one indexing operation if all of them are full."""
        starts = rows * self.seq_len
        if len(rows) < size or starts.max() + self.seq_len >= len(self.tokens):
            return super().batch(rows, size)
        self.check()
        windows = self._sliding_windows[starts]
        return {"input_ids": windows[:, :-1].astype(np.int32), "labels": windows[:, 1:].astype(np.int32)}

    @cached_property
    def _sliding_windows(self) -> NDArray[Any]:
        return np.lib.stride_tricks.sliding_window_view(self.tokens, self.seq_len + 1)


class ConcatRows(TokenRows):
    """The rows of several sources, one after another."""

    def __init__(self, sources: Sequence[TokenRows]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self.seq_len = sources[0].seq_len
        self.isolated = any(source.isolated for source in sources)
        self.identity = "+".join(source.identity for source in sources)
        self.counts = sum((source.counts for source in sources), Counts())

    def __len__(self) -> int:
        return self._starts[-1]

    def segments(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        found = []
        for row in rows.tolist():
            index = bisect.bisect_right(self._starts, row) - 1
            found += self._sources[index].segments(np.array([row - self._starts[index]]))
        return found
