"""Batches of whole examples, padded or packed."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from unified_trainer.data.packing.bins import Segment, batch_of
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.loaders.windows import Arrays


class Batches:
    """A validation set. The last batch may be short, and each is made anew, so it may be changed."""

    def __init__(
        self, rows: Any, size: int, make: Callable[[Any], Arrays], counts: Counter[str] | None = None
    ) -> None:
        self._rows, self._size, self._make = rows, size, make
        self.counts = counts or Counter()
        """Of the examples that were skipped or cut, by the reason."""

    def __len__(self) -> int:
        return -(-len(self._rows) // self._size)

    def __getitem__(self, index: int) -> Arrays:
        start = range(len(self))[index] * self._size
        return self._make(self._rows[start : start + self._size])

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.__getitem__, range(len(self)))


def pad_id(tokenizer: Any) -> int:
    for pad in (tokenizer.pad_token_id, tokenizer.eos_token_id):
        if pad is not None:
            return pad
    raise InputError("The tokenizer has no token to pad with. Set its `pad_token` or its `eos_token`.")


def pack_evenly(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The indices in each pack. The longest goes first, into the emptiest pack or else into a new one."""
    packs: list[list[int]] = []
    fills: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if fills and fills[0][0] + lengths[index] <= capacity:
            fill, number = heapq.heappop(fills)
        else:
            fill, number = 0, len(packs)
            packs.append([])
        packs[number].append(index)
        heapq.heappush(fills, (fill + lengths[index], number))
    return packs


def padded(rows: Sequence[Sequence[Segment]], length: int, pad: int) -> Arrays:
    """Of one piece a row. The mask follows from its length, since the pad token may be EOS."""
    batch = _batch(rows, length, pad)
    return {
        "input_ids": batch["input_ids"],
        "labels": batch["labels"],
        "attention_mask": batch["segment_ids"],
    }


def packed(rows: Sequence[Sequence[Segment]], length: int, pad: int) -> Arrays:
    batch = _batch(rows, length, pad)
    segments = batch["segment_ids"]
    cuts = np.append(np.flatnonzero(np.diff(segments, prepend=-1)), segments.size).astype(np.int32)
    longest = int(np.diff(cuts).max())
    return batch | {
        "_packed_seq_ids": segments.copy(),
        "cu_seq_lens_q": cuts,
        "cu_seq_lens_k": cuts.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _batch(rows: Sequence[Sequence[Segment]], length: int, pad: int) -> Arrays:
    batch = batch_of(rows, len(rows), length, isolated=True, pad=pad)
    return {key: np.asarray(value, np.int64) for key, value in batch.items()}
