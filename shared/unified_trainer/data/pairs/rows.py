"""Lays a store of pairs out in rows, one pair in each."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.config.data import DataConfig
from unified_trainer.data.packing.packed import DIFFERENCE_CUT_OFF, REPLY_CUT_OFF, TOO_LONG, PackedRows
from unified_trainer.data.packing.windows import Counts
from unified_trainer.data.store import TokenStore
from unified_trainer.utils.errors import InputError


def build_pair_rows(
    store: TokenStore, config: DataConfig, start: int = 0, end: int | None = None
) -> PackedRows:
    """Return the pairs from token `start` to `end`, each as a row of the chosen and the rejected sequence.

    Each of the two has up to `data.seq_len` positions, so a row has twice as many.
    """
    end = len(store.tokens) if end is None else end
    trained = np.empty(0, np.uint8) if store.trained is None else store.trained
    first, last = np.searchsorted(store.ends, [start, end], "right").tolist()
    bounds = np.concatenate([[start], store.ends[first:last]]).astype(np.int64)
    starts, full_ends = bounds[:-1].reshape(-1, 2), bounds[1:].reshape(-1, 2)
    ends = np.minimum(full_ends, starts + config.seq_len + 1)
    overlong = (ends < full_ends).any(1)
    if config.overlong == "error" and overlong.any():
        index = int(overlong.argmax())
        raise InputError(
            f"{store.locate(first + 2 * index)}: the prompt and a reply have "
            f"{(full_ends - starts)[index].max():,} tokens, and a row holds {config.seq_len + 1:,}. Raise "
            "`data.seq_len`, or set `data.overlong` to drop or truncate."
        )
    dropped = Counter(store.dropped if start == 0 else {})
    kept = np.ones(len(starts), bool)
    truncates = config.overlong == "truncate"
    for index in np.flatnonzero(overlong).tolist():
        reason: str | None = TOO_LONG
        if truncates:
            reason = _lost_by_cutting(store.tokens, trained, starts[index], ends[index])
        if reason:
            dropped[reason] += 1
            kept[index] = False
    pieces = np.stack([starts[kept], ends[kept]], -1).reshape(-1, 2)
    pairs, tokens = len(pieces) // 2, int(np.diff(pieces).sum())
    targets = sum(int(np.count_nonzero(trained[begin:stop])) for begin, stop in pieces.tolist())
    cut = +Counter(short=int((overlong & kept).sum()))
    counts = Counts(pairs, tokens, targets, tokens - 2 * pairs, dropped, cut)
    identity = f"{store.sha256}[{start}:{end}]/{config.seq_len}/pairs{'/truncated' if truncates else ''}"
    plan = {"pieces": pieces.ravel(), "rows": 2 * np.arange(1, pairs + 1)}
    return PackedRows(store, plan, 2 * config.seq_len, identity, True, counts)


def _lost_by_cutting(
    tokens: NDArray[Any], trained: NDArray[Any], starts: NDArray[Any], ends: NDArray[Any]
) -> str | None:
    """Return why a pair is of no use once it is cut to these bounds, or None if its replies still differ."""
    chosen, rejected = map(slice, starts, ends)
    if not (trained[chosen].any() and trained[rejected].any()):
        return REPLY_CUT_OFF
    return DIFFERENCE_CUT_OFF if np.array_equal(tokens[chosen], tokens[rejected]) else None
