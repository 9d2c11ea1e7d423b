"""Rows of tokens that can be taken in any order, and the simplest kind: consecutive windows."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.data.packing.bins import Segment, batch_of
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import Batch


@dataclass(frozen=True)
class Counts:
    """Of what is trained on."""

    documents: int = 0
    tokens: int = 0
    targets: int = 0
    places: int = 0
    """Those of the rows that are no padding."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Records and examples, by reason."""
    cut: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class TokenRows:
    seq_len: int
    identity: str
    """Equal for two only if their rows are."""
    isolated: bool
    """Whether a batch says where its documents are."""
    counts: Counts

    def __len__(self) -> int:
        raise NotImplementedError

    def pieces(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        raise NotImplementedError

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """The given rows, filled up to `size` with rows that have no targets."""
        return batch_of(self.pieces(rows), size, self.seq_len, isolated=self.isolated)

    def in_order(self, batch_size: int, assignment: DeviceAssignment = SINGLE_DEVICE) -> Iterator[Batch]:
        parts, size = assignment.micro_batches(len(self), batch_size)
        return (self.batch(np.arange(part.start, part.stop), size) for part in parts)


class Windows(TokenRows):
    """The short last one included: each token but the first is a target once."""

    isolated = False

    def __init__(
        self,
        tokens: NDArray[Any],
        seq_len: int,
        identity: str,
        check: Callable[[], None] = lambda: None,
        documents: int = 1,
        dropped: Counter[str] | None = None,
    ) -> None:
        self.tokens, self.seq_len, self.identity, self._check = np.asarray(tokens), seq_len, identity, check
        targets = max(0, len(tokens) - 1)
        self.counts = Counts(documents, len(tokens), targets, targets, dropped or Counter())

    def __len__(self) -> int:
        return -(-self.counts.targets // self.seq_len)

    def pieces(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        self._check()
        return [
            [Segment(self.tokens[start : start + self.seq_len + 1])]
            for start in (rows * self.seq_len).tolist()
        ]

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """Whole rows are taken in one go."""
        starts = rows * self.seq_len
        if len(rows) < size or starts.max() + self.seq_len >= len(self.tokens):
            return super().batch(rows, size)
        self._check()
        windows = self._from_each_token[starts]
        return {"input_ids": windows[:, :-1].astype(np.int32), "labels": windows[:, 1:].astype(np.int32)}

    @cached_property
    def _from_each_token(self) -> NDArray[Any]:
        return np.lib.stride_tricks.sliding_window_view(self.tokens, self.seq_len + 1)


class Joined(TokenRows):
    """The rows of several sources, one after another."""

    def __init__(self, parts: Sequence[TokenRows]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]
        self.seq_len, self.isolated = parts[0].seq_len, any(part.isolated for part in parts)
        self.identity = "+".join(part.identity for part in parts)
        self.counts = sum((part.counts for part in parts), Counts())

    def __len__(self) -> int:
        return self._starts[-1]

    def pieces(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        owners = ((bisect.bisect_right(self._starts, row) - 1, row) for row in rows.tolist())
        return [self._parts[at].pieces(np.array([row - self._starts[at]]))[0] for at, row in owners]
