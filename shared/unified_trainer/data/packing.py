"""Puts documents into rows without splitting one, and rows into a batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.protocol import NO_TARGET, Batch

PACKING_VERSION = 1
"""Of `pack_tightly` and of how documents are cut for it. Stored runs depend on both."""


class Piece(NamedTuple):
    """A document or a window of one. Its n tokens take n - 1 places of a row."""

    tokens: NDArray[Any]
    trained: NDArray[Any] | None = None
    """For each token, whether it is a target. None is all."""


def batch_of(
    rows: Sequence[Sequence[Piece]], size: int, seq_len: int, *, isolated: bool, pad: int = 0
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
    """The indices in each row. A row starts with the longest that is left, and is then filled exactly if one
    or two more can do that, or else takes the longest that fits and tries again."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(lengths))):
        waiting[lengths[index]].append(index)
    # Sets of lengths as bits. In the mirrored one, a shift lines each length up with its complement.
    present = sum(1 << length for length in waiting)
    mirrored = sum(1 << (capacity - length) for length in waiting)
    rows = []
    while present:
        row, room = [], capacity
        while fitting := present & ((2 << room) - 1):
            length = fitting.bit_length() - 1
            if row and length < room:
                pairs = fitting & (mirrored >> (capacity - room))
                if room % 2 == 0 and len(waiting.get(room // 2, ())) < 2:
                    pairs &= ~(1 << (room // 2))
                length = pairs.bit_length() - 1 if pairs else length
            row.append(waiting[length].pop())
            room -= length
            if not waiting[length]:
                present, mirrored = present ^ (1 << length), mirrored ^ (1 << (capacity - length))
        rows.append(row)
    return rows
