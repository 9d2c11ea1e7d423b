"""Lays a store's documents out in rows."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import DataConfig
from unified_trainer.data.packing.bins import PACKING_VERSION, Segment, pack_tightly
from unified_trainer.data.packing.windows import Counts, TokenRows, Windows
from unified_trainer.data.store import TokenStore, cached_folder, read_arrays, write_arrays
from unified_trainer.engine.protocol import NO_TARGET, Batch
from unified_trainer.utils.errors import InputError

TOO_LONG = "longer than a row"
REPLY_CUT_OFF = "with no reply within a row"
DIFFERENCE_CUT_OFF = "with identical replies within a row"
LENGTH_REASONS = (TOO_LONG, REPLY_CUT_OFF, DIFFERENCE_CUT_OFF)
"""The reasons for dropping an example or a pair that a longer row would remove."""
_STORED_COUNTS = ("documents", "tokens", "targets", "places")
_PACKED_TOGETHER = 1 << 14
"""The number of documents that are packed with each other, so that memory does not grow with the data."""

RowPlan = dict[str, NDArray[np.int64]]
"""The arrays `pieces`, with each segment's start and end, and `rows`, with the segments up to a row's end."""


@dataclass(frozen=True)
class PackedRows(TokenRows):
    """Rows that hold the segments which a plan names."""

    store: TokenStore
    plan: RowPlan
    seq_len: int
    identity: str
    isolated: bool
    counts: Counts

    def __len__(self) -> int:
        return len(self.plan["rows"])

    def segments(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        tokens, trained = self.store.tokens, self.store.trained
        bounds = self.plan["pieces"].reshape(-1, 2)
        lasts = self.plan["rows"][rows].tolist()
        firsts = np.where(rows > 0, self.plan["rows"][rows - 1], 0).tolist()
        spans = (bounds[first:last].tolist() for first, last in zip(firsts, lasts, strict=True))
        if trained is None:
            return [[Segment(tokens[start:end]) for start, end in row] for row in spans]
        return [[Segment(tokens[start:end], trained[start:end]) for start, end in row] for row in spans]

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """Return the given rows without a loop over their segments, of which a row may hold hundreds."""
        if not len(rows):
            return super().batch(rows, size)
        lasts = self.plan["rows"][rows]
        counts = lasts - np.where(rows > 0, self.plan["rows"][rows - 1], 0)
        firsts = np.cumsum(counts) - counts
        row_of_segment = np.repeat(np.arange(len(rows)), counts)
        numbers = np.arange(len(row_of_segment)) - firsts[row_of_segment]
        starts, ends = self.plan["pieces"].reshape(-1, 2)[(lasts - counts)[row_of_segment] + numbers].T

        # The flat batch is a series of runs: each row's segments, then its padding. The last fills the batch.
        runs = np.zeros((3, len(numbers) + len(rows)), np.int64)
        runs[:, np.arange(len(numbers)) + row_of_segment] = ends - starts - 1, starts, numbers + 1
        lengths, run_starts, run_ids = runs
        filled = np.add.reduceat(ends - starts - 1, firsts)
        lengths[firsts + counts + np.arange(len(rows))] = self.seq_len - filled
        lengths[-1] += (size - len(rows)) * self.seq_len
        offsets = np.cumsum(lengths) - lengths
        flat = np.arange(size * self.seq_len)
        indices = flat + np.repeat(run_starts - offsets, lengths)
        segment_ids = np.repeat(run_ids.astype(np.int32), lengths)
        padding = np.flatnonzero(segment_ids == 0)
        indices[padding] = 0

        input_ids = self.store.tokens.take(indices).astype(np.int32)
        labels = self.store.tokens[1:].take(indices).astype(np.int32)
        if self.store.trained is not None:
            labels[self.store.trained[1:].take(indices) == 0] = NO_TARGET
        input_ids[padding] = 0
        labels[padding] = NO_TARGET
        batch = {"input_ids": input_ids, "labels": labels}
        if self.isolated:
            positions = flat.astype(np.int32) - np.repeat(offsets.astype(np.int32), lengths)
            positions[padding] = 0
            batch |= {"position_ids": positions, "segment_ids": segment_ids}
        return {name: array.reshape(size, self.seq_len) for name, array in batch.items()}


def build_rows(
    store: TokenStore, config: DataConfig, cache: Path | None, start: int = 0, end: int | None = None
) -> TokenRows:
    """Return the rows of the tokens from `start` to `end`. Without a cache, their plan stays in memory."""
    end = len(store.tokens) if end is None else end
    first = int(np.searchsorted(store.ends, start, "right"))
    count = min(int(np.searchsorted(store.ends, end)) + 1, len(store.ends)) - first
    identity = f"{store.sha256}[{start}:{end}]/{config.seq_len}"
    dropped = Counter(store.dropped if start == 0 else {})
    is_open = config.packing and not config.isolate_documents
    if store.trained is None and (count <= 1 or is_open):
        return Windows(store.tokens[start:end], config.seq_len, identity, store.check, count, dropped)
    identity += f"/{'packed' if config.packing else 'padded'}-{PACKING_VERSION}"
    if store.trained is not None and config.overlong == "truncate":
        identity += "/truncated"
    planner = _Planner(store, config)
    chunks = planner.plan(range(first, first + count), start, end)
    if cache is None:
        made = list(chunks)
        plan = {name: np.concatenate([chunk[name] for chunk in made]) for name in made[0]}
        metadata = planner.metadata()
    else:
        key = [identity, config.overlong]
        folder = cached_folder(cache, key, lambda scratch: write_arrays(scratch, chunks, planner.metadata))
        plan, metadata = read_arrays(folder)
    documents, tokens, targets, positions = (metadata["counts"][name] for name in _STORED_COUNTS)
    dropped += Counter(metadata["dropped"])
    counts = Counts(documents, tokens, targets, positions, dropped, Counter(metadata["cut"]))
    if is_open:
        identity += "/open"
    return PackedRows(store, plan, config.seq_len, identity, config.packing and not is_open, counts)


class _Planner:
    """Plans rows. A plain document is cut into the windows that it would have alone; an example is not."""

    def __init__(self, store: TokenStore, config: DataConfig) -> None:
        self._store = store
        self._config = config
        self._counts = dict.fromkeys(_STORED_COUNTS, 0)
        self._dropped: Counter[str] = Counter()
        self._cut: Counter[str] = Counter()

    def metadata(self) -> dict[str, Any]:
        return {"counts": self._counts, "dropped": +self._dropped, "cut": +self._cut}

    def plan(self, documents: range, start: int, end: int) -> Iterator[RowPlan]:
        """Yield the plan in chunks: for each group of documents, its full windows and then what is left."""
        yield {name: np.empty(0, "<i8") for name in ("pieces", "rows")}
        seq_len = self._config.seq_len
        done = 0
        for first in documents[::_PACKED_TOGETHER]:
            ends = np.minimum(self._store.ends[first : min(first + _PACKED_TOGETHER, documents.stop)], end)
            starts = np.concatenate([[start], ends[:-1]])
            start = int(ends[-1])
            starts, ends, targets = self._filter(starts, ends, first)
            sizes = len(ends), (ends - starts).sum(), targets.sum(), (ends - starts - 1).sum()
            for name, size in zip(_STORED_COUNTS, sizes, strict=True):
                self._counts[name] += int(size)
            full = (ends - starts - 1) // seq_len
            for window_starts in _window_starts(starts, full, seq_len):
                bounds = np.stack([window_starts, window_starts + seq_len + 1], 1)
                rows = done + 1 + np.arange(len(bounds))
                yield {"pieces": bounds.astype("<i8").ravel(), "rows": rows.astype("<i8")}
                done += len(bounds)
            rests = np.stack([starts + full * seq_len, ends], 1)[starts + full * seq_len < ends - 1]
            if self._config.packing:
                groups = pack_tightly((rests[:, 1] - rests[:, 0] - 1).tolist(), seq_len)
            else:
                groups = [[index] for index in range(len(rests))]
            order = list(itertools.chain.from_iterable(groups))
            row_sizes = np.array(list(map(len, groups)), "<i8")
            yield {"pieces": rests[order].astype("<i8").ravel(), "rows": done + np.cumsum(row_sizes)}
            done += len(order)

    def _filter(self, starts: NDArray[Any], ends: NDArray[Any], first: int) -> tuple[NDArray[Any], ...]:
        """Return the starts, the ends and the numbers of targets of the documents that are kept."""
        trained = self._store.trained
        seq_len = self._config.seq_len
        overlong = ends - starts - 1 > seq_len
        if trained is None:
            targets = np.maximum(ends - starts - 1, 0)
            self._dropped["of a single token"] += int((targets == 0).sum())
            self._cut["into windows"] += int(overlong.sum())
            return starts[targets > 0], ends[targets > 0], targets[targets > 0]
        if self._config.overlong == "error" and overlong.any():
            index = int(overlong.argmax())
            raise InputError(
                f"{self._store.locate(first + index)}: an example has {ends[index] - starts[index]:,} "
                f"tokens, and a row holds {seq_len + 1:,}. Raise `data.seq_len`, or set `data.overlong` to "
                "drop or truncate."
            )
        ends = np.minimum(ends, starts + seq_len + 1)
        bounds = zip(starts.tolist(), ends.tolist(), strict=True)
        targets = np.array([np.count_nonzero(trained[start + 1 : end]) for start, end in bounds])
        if self._config.overlong == "truncate":
            reason = REPLY_CUT_OFF
        else:
            reason = TOO_LONG
            targets[overlong] = 0
        kept = targets > 0
        self._dropped[reason] += int((overlong & ~kept).sum())
        self._dropped["without a reply"] += int((~overlong & ~kept).sum())
        self._cut["short"] += int((overlong & kept).sum())
        return starts[kept], ends[kept], targets[kept]


def _window_starts(starts: NDArray[Any], counts: NDArray[Any], seq_len: int) -> Iterator[NDArray[Any]]:
    """Yield, in chunks, the starts of the `counts[i]` consecutive windows from each `starts[i]`."""
    totals = np.cumsum(counts)
    total = int(counts.sum())
    for first in range(0, total, 1 << 18):
        numbers = np.arange(first, min(first + (1 << 18), total))
        documents = np.searchsorted(totals, numbers, "right")
        yield starts[documents] + (numbers - totals[documents] + counts[documents]) * seq_len
