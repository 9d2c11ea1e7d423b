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
from unified_trainer.data.store import TokenStore, cached, read_arrays, write_arrays
from unified_trainer.engine.protocol import NO_TARGET, Batch
from unified_trainer.utils.errors import InputError

TOO_LONG = "longer than a row"
MOST_DROPPED = 0.05
"""The share of a source's examples that may be too long for a row, unless `data.overlong` is set."""
_TOGETHER = 1 << 14
"""Documents that are packed with each other, so that memory does not grow with the data."""

Plan = dict[str, NDArray[np.int64]]
"""`pieces` has the start and the end of each, flat, and `rows` the number of pieces up to each row's end."""


@dataclass(frozen=True)
class Packed(TokenRows):
    store: TokenStore
    plan: Plan
    seq_len: int
    identity: str
    isolated: bool
    counts: Counts

    def __len__(self) -> int:
        return len(self.plan["rows"])

    def pieces(self, rows: NDArray[np.int64]) -> list[list[Segment]]:
        tokens, trained, bounds = self.store.tokens, self.store.trained, self.plan["pieces"].reshape(-1, 2)
        lasts = self.plan["rows"][rows].tolist()
        firsts = np.where(rows > 0, self.plan["rows"][rows - 1], 0).tolist()
        return [
            [
                Segment(tokens[start:end], trained if trained is None else trained[start:end])
                for start, end in bounds[first:last].tolist()
            ]
            for first, last in zip(firsts, lasts, strict=True)
        ]

    def batch(self, rows: NDArray[np.int64], size: int) -> Batch:
        """The same as from `pieces`, without a step for each: a row may hold hundreds."""
        if not len(rows):
            return super().batch(rows, size)
        lasts, store = self.plan["rows"][rows], self.store
        counts = lasts - np.where(rows > 0, self.plan["rows"][rows - 1], 0)
        owners, firsts = np.repeat(np.arange(len(rows)), counts), np.cumsum(counts) - counts
        numbers = np.arange(len(owners)) - firsts[owners]
        starts, ends = self.plan["pieces"].reshape(-1, 2)[(lasts - counts)[owners] + numbers].T
        # Each row's pieces are followed by a run of padding, and the last row's fills the batch.
        runs, places = np.zeros((3, len(owners) + len(rows)), np.int64), np.arange(len(owners)) + owners
        (lengths, sources, segments), paddings = runs, firsts + counts + np.arange(len(rows))
        runs[:, places] = ends - starts - 1, starts, numbers + 1
        lengths[paddings] = self.seq_len - np.add.reduceat(ends - starts - 1, firsts)
        lengths[-1] += (size - len(rows)) * self.seq_len
        offsets, flat = np.cumsum(lengths) - lengths, np.arange(size * self.seq_len)
        at, segment_ids = (
            flat + np.repeat(sources - offsets, lengths),
            np.repeat(segments.astype(np.int32), lengths),
        )
        padding = np.flatnonzero(segment_ids == 0)
        at[padding] = 0
        input_ids, labels = store.tokens.take(at).astype(np.int32), store.tokens[1:].take(at).astype(np.int32)
        if store.trained is not None:
            labels[store.trained[1:].take(at) == 0] = NO_TARGET
        input_ids[padding], labels[padding] = 0, NO_TARGET
        batch = {"input_ids": input_ids, "labels": labels}
        if self.isolated:
            positions = flat.astype(np.int32) - np.repeat(offsets.astype(np.int32), lengths)
            positions[padding] = 0
            batch |= {"position_ids": positions, "segment_ids": segment_ids}
        return {name: array.reshape(size, self.seq_len) for name, array in batch.items()}


def lay_out(
    store: TokenStore, config: DataConfig, cache: Path | None, start: int = 0, end: int | None = None
) -> TokenRows:
    """The rows of the tokens from `start` to `end`. Without a cache, their plan stays in memory."""
    end, seq_len = len(store.tokens) if end is None else end, config.seq_len
    first, last = int(np.searchsorted(store.ends, start, "right")), int(np.searchsorted(store.ends, end)) + 1
    identity, dropped = (
        f"{store.sha256}[{start}:{end}]/{seq_len}",
        Counter(store.dropped if start == 0 else {}),
    )
    count = min(last, len(store.ends)) - first
    if store.trained is None and (count <= 1 or (config.packing and not config.isolate_documents)):
        return Windows(store.tokens[start:end], seq_len, identity, store.check, count, dropped)
    cuts = store.trained is not None and config.overlong == "truncate"
    identity += f"/{'packed' if config.packing else 'padded'}-{PACKING_VERSION}" + "/truncated" * cuts
    planner = _Planner(store, config)
    parts = planner.parts(range(first, first + count), start, end)
    if cache is None:
        made = list(parts)
        plan, facts = (
            {name: np.concatenate([part[name] for part in made]) for name in made[0]},
            planner.facts(),
        )
    else:
        plan, facts = read_arrays(
            cached(cache, [identity, config.overlong], lambda at: write_arrays(at, parts, planner.facts))
        )
    counts = Counts(**facts["counts"], dropped=dropped + Counter(facts["dropped"]), cut=Counter(facts["cut"]))
    isolated = config.packing and config.isolate_documents
    return Packed(
        store, plan, seq_len, identity + "/open" * (config.packing and not isolated), isolated, counts
    )


def check_few_are_dropped(path: Path, counts: Counts, config: DataConfig) -> None:
    total = counts.documents + (dropped := counts.dropped[TOO_LONG])
    if config.overlong is None and dropped > MOST_DROPPED * total:
        raise InputError(
            f"{dropped:,} of the {total:,} examples of {path} ({dropped / total:.0%}) are longer than a row "
            f"of {config.seq_len:,} tokens. Raise `data.seq_len` if the model's context allows it, or set "
            "`data.overlong` to drop or truncate."
        )


class _Planner:
    """A plain document is cut into the windows that it would have alone, and an example is kept whole."""

    def __init__(self, store: TokenStore, config: DataConfig) -> None:
        self._store, self._config = store, config
        self._counts = dict.fromkeys(("documents", "tokens", "targets", "places"), 0)
        self._dropped: Counter[str] = Counter()
        self._cut: Counter[str] = Counter()

    def facts(self) -> dict[str, Any]:
        return {"counts": self._counts, "dropped": +self._dropped, "cut": +self._cut}

    def parts(self, documents: range, start: int, end: int) -> Iterator[Plan]:
        yield {name: np.empty(0, "<i8") for name in ("pieces", "rows")}
        done, seq_len = 0, self._config.seq_len
        for first in documents[::_TOGETHER]:
            ends = np.minimum(self._store.ends[first : min(first + _TOGETHER, documents.stop)], end)
            starts, start = np.concatenate([[start], ends[:-1]]), int(ends[-1])
            starts, ends, targets = self._kept(starts, ends, first)
            sizes = {"documents": len(ends), "tokens": (ends - starts).sum(), "targets": targets.sum()}
            for name, size in (sizes | {"places": (ends - starts - 1).sum()}).items():
                self._counts[name] += int(size)
            whole = (ends - starts - 1) // seq_len
            for piece_starts in _whole_windows(starts, whole, seq_len):
                rows = done + 1 + np.arange(len(piece_starts))
                yield {
                    "pieces": np.stack([piece_starts, piece_starts + seq_len + 1], 1).astype("<i8").ravel(),
                    "rows": rows.astype("<i8"),
                }
                done += len(piece_starts)
            rests = np.stack([starts + whole * seq_len, ends], 1)[starts + whole * seq_len < ends - 1]
            lengths = (rests[:, 1] - rests[:, 0] - 1).tolist()
            groups = (
                pack_tightly(lengths, seq_len) if self._config.packing else [[at] for at in range(len(rests))]
            )
            order, sizes_of_rows = (
                list(itertools.chain.from_iterable(groups)),
                np.array(list(map(len, groups)), "<i8"),
            )
            yield {"pieces": rests[order].astype("<i8").ravel(), "rows": done + np.cumsum(sizes_of_rows)}
            done += len(order)

    def _kept(self, starts: NDArray[Any], ends: NDArray[Any], first: int) -> tuple[NDArray[Any], ...]:
        """With the number of targets of each."""
        trained, seq_len = self._store.trained, self._config.seq_len
        overlong = ends - starts - 1 > seq_len
        if trained is None:
            targets = np.maximum(ends - starts - 1, 0)
            self._dropped["of a single token"] += int((targets == 0).sum())
            self._cut["into windows"] += int(overlong.sum())
            return starts[targets > 0], ends[targets > 0], targets[targets > 0]
        if self._config.overlong == "error" and overlong.any():
            raise self._overlong(first + (at := int(overlong.argmax())), int(ends[at] - starts[at]))
        ends = np.minimum(ends, starts + seq_len + 1)
        targets = np.array(
            [
                np.count_nonzero(trained[at + 1 : end])
                for at, end in zip(starts.tolist(), ends.tolist(), strict=True)
            ]
        )
        if self._config.overlong == "truncate":
            why = "with no reply within a row"
        else:
            targets[overlong], why = 0, TOO_LONG
        kept = targets > 0
        self._dropped.update(
            {why: int((overlong & ~kept).sum()), "without a reply": int((~overlong & ~kept).sum())}
        )
        self._cut["short"] += int((overlong & kept).sum())
        return starts[kept], ends[kept], targets[kept]

    def _overlong(self, document: int, length: int) -> InputError:
        return InputError(
            f"{self._store.place_of(document)}: an example has {length:,} tokens, and a row "
            f"holds {self._config.seq_len + 1:,}. Raise `data.seq_len`, or set `data.overlong` to drop or "
            "truncate."
        )


def _whole_windows(starts: NDArray[Any], counts: NDArray[Any], seq_len: int) -> Iterator[NDArray[Any]]:
    """Where they start, some at a time."""
    totals = np.cumsum(counts)
    for at in range(0, total := int(counts.sum()), 1 << 18):
        numbers = np.arange(at, min(at + (1 << 18), total))
        owners = np.searchsorted(totals, numbers, "right")
        yield starts[owners] + (numbers - totals[owners] + counts[owners]) * seq_len
