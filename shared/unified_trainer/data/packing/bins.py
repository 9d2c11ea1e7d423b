"""Packs documents into rows without splitting one, and rows into a batch."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.protocol import NO_TARGET, Batch

PACKING_VERSION = 1
"""The version of `pack_tightly` and of how documents are cut for it. Stored runs depend on both."""
_STRATEGIES = ((4, 0), (0, 0), (4, 3), (4, 6), (4, 10))
"""The (`gap`, `from_shortest`) to try with `_pack_rows`, in percent of a row and of the documents."""


class Segment(NamedTuple):
    """A document or a window of one. Its n tokens take n - 1 positions of a row."""

    tokens: NDArray[Any]
    trained: NDArray[Any] | None = None
    """A flag for each token that is a target. None stands for all."""


class MarkedText(NamedTuple):
    """An example before it is tokenized."""

    text: str
    spans: list[tuple[int, int]]
    """The characters of each reply, with what ends its turn."""


def collate_rows(
    rows: Sequence[Sequence[Segment]], size: int, seq_len: int, *, isolated: bool, pad: int = 0
) -> Batch:
    """Return rows as a batch, filled up to `size` with rows that have no targets.

    If documents are `isolated`, the batch has their positions and their segment ids, which are 0 for padding.
    """
    input_ids = np.full((size, seq_len), pad, np.int32)
    labels = np.full((size, seq_len), NO_TARGET, np.int32)
    positions, segments = np.zeros((2, size if isolated else 0, seq_len), np.int32)
    for index, row in enumerate(rows):
        end = 0
        for number, (tokens, trained) in enumerate(row, 1):
            start, end = end, end + len(tokens) - 1
            input_ids[index, start:end] = tokens[:-1]
            labels[index, start:end] = tokens[1:]
            if trained is not None:
                labels[index, start:end][trained[1:] == 0] = NO_TARGET
            if isolated:
                positions[index, start:end] = np.arange(end - start)
                segments[index, start:end] = number
    batch = {"input_ids": input_ids, "labels": labels}
    return batch | {"position_ids": positions, "segment_ids": segments} if isolated else batch


def pack_tightly(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Return the indices in each row, by the first strategy that leaves under 1% of padding, or the best."""
    best = None
    for gap, from_shortest in _STRATEGIES:
        rows = _pack_rows(lengths, capacity, capacity * gap // 100, len(lengths) * from_shortest // 100)
        best = rows if best is None or len(rows) < len(best) else best
        if len(best) * capacity * 99 <= sum(lengths) * 100:
            break
    return best or []


def _pack_rows(lengths: Sequence[int], capacity: int, gap: int, from_shortest: int) -> list[list[int]]:
    """Fill each row with the longest length that fits, or with a pair if that would leave more than `gap`.

    The first `from_shortest` rows start with the shortest and two of like length, which uses up middle
    lengths.
    """
    waiting: dict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(lengths))):
        waiting[lengths[index]].append(index)
    # Two bit sets of the waiting lengths: length n is bit n of `present`, and bit capacity - n of `mirrored`.
    present = sum(1 << length for length in waiting)
    mirrored = sum(1 << (capacity - length) for length in waiting)
    rows: list[list[int]] = []
    while present:
        row: list[int] = []
        room = capacity
        while fitting := present & ((2 << room) - 1):
            is_early = len(rows) < from_shortest
            candidates = fitting & -fitting if is_early and not row else fitting
            length = candidates.bit_length() - 1
            seeks_pair = len(row) == 1 if is_early else bool(row) and room - length > gap
            if seeks_pair:
                largest = min(room, 2 * length)  # No pair is longer than twice the longest that fits.
                for total in range(largest, max(0 if is_early else length, room - 32), -1):
                    pairs = fitting & (mirrored >> (capacity - total))
                    if total % 2 == 0 and len(waiting.get(total // 2, ())) < 2:
                        pairs &= ~(1 << (total // 2))
                    if pairs:
                        length = (pairs & ((2 << total // 2) - 1) if is_early else pairs).bit_length() - 1
                        break
            row.append(waiting[length].pop())
            room -= length
            if not waiting[length]:
                present ^= 1 << length
                mirrored ^= 1 << (capacity - length)
        rows.append(row)
    return rows


def pack_evenly(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Return the indices in each row. The longest goes first, into the emptiest row or a new one."""
    rows: list[list[int]] = []
    fills: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if fills and fills[0][0] + lengths[index] <= capacity:
            fill, number = heapq.heappop(fills)
        else:
            fill, number = 0, len(rows)
            rows.append([])
        rows[number].append(index)
        heapq.heappush(fills, (fill + lengths[index], number))
    return rows
