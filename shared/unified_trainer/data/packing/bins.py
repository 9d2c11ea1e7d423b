"""Puts documents into rows without splitting one, and rows into a batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.protocol import NO_TARGET, Batch

PACKING_VERSION = 1
"""Of `pack_tightly` and of how documents are cut for it. Stored runs depend on both."""
_WAYS = ((4, 0), (0, 0), (4, 3), (4, 6), (4, 10))
"""In percent: the gap of a row that is put up with, and the rows, for each document, that start with the
shortest."""


class Segment(NamedTuple):
    """A document or a window of one. Its n tokens take n - 1 places of a row."""

    tokens: NDArray[Any]
    trained: NDArray[Any] | None = None
    """For each token, whether it is a target. None is all."""


class Marked(NamedTuple):
    """An example before it is tokenized."""

    text: str
    spans: list[tuple[int, int]]
    """The characters of each reply, with what ends its turn."""


def batch_of(
    rows: Sequence[Sequence[Segment]], size: int, seq_len: int, *, isolated: bool, pad: int = 0
) -> Batch:
    """Filled up to `size` with rows that have no targets. Segments count from 1, and padding is segment 0."""
    input_ids = np.full((size, seq_len), pad, np.int32)
    labels = np.full((size, seq_len), NO_TARGET, np.int32)
    positions, segments = np.zeros((2, size * isolated, seq_len), np.int32)
    for index, pieces in enumerate(rows):
        end = 0
        for number, (tokens, trained) in enumerate(pieces, 1):
            start, end = end, end + len(tokens) - 1
            input_ids[index, start:end], labels[index, start:end] = tokens[:-1], tokens[1:]
            if trained is not None:
                labels[index, start:end][trained[1:] == 0] = NO_TARGET
            if isolated:
                positions[index, start:end], segments[index, start:end] = np.arange(end - start), number
    batch = {"input_ids": input_ids, "labels": labels}
    return batch | {"position_ids": positions, "segment_ids": segments} if isolated else batch


def pack_tightly(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The indices in each row: the first way that leaves under 1% of padding, or else the best of `_WAYS`."""
    best = None
    for gap, share in _WAYS:
        rows = _packed(lengths, capacity, capacity * gap // 100, len(lengths) * share // 100)
        best = rows if best is None or len(rows) < len(best) else best
        if len(best) * capacity * 99 <= sum(lengths) * 100:
            break
    return best or []


def _packed(lengths: Sequence[int], capacity: int, gap: int, from_shortest: int) -> list[list[int]]:
    """A row takes the longest that fits. If that would leave more than `gap`, it looks for two that fill it.

    The first `from_shortest` rows start with the shortest and two of like length, which uses up middle
    lengths.
    """
    waiting: dict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(lengths))):
        waiting[lengths[index]].append(index)
    # Sets of lengths as bits. In the mirrored one, a shift lines each length up with its complement.
    present = sum(1 << length for length in waiting)
    mirrored = sum(1 << (capacity - length) for length in waiting)
    rows: list[list[int]] = []
    while present:
        row: list[int] = []
        room = capacity
        while fitting := present & ((2 << room) - 1):
            is_early = len(rows) < from_shortest
            length = (fitting & -fitting if is_early and not row else fitting).bit_length() - 1
            seeks_two = len(row) == 1 if is_early else row and room - length > gap
            for total in range(room, max(0 if is_early else length, room - 32), -1) if seeks_two else ():
                pairs = fitting & (mirrored >> (capacity - total))
                if total % 2 == 0 and len(waiting.get(total // 2, ())) < 2:
                    pairs &= ~(1 << (total // 2))
                if pairs:
                    length = (pairs & ((2 << total // 2) - 1) if is_early else pairs).bit_length() - 1
                    break
            row.append(waiting[length].pop())
            room -= length
            if not waiting[length]:
                present, mirrored = present ^ (1 << length), mirrored ^ (1 << (capacity - length))
        rows.append(row)
    return rows
