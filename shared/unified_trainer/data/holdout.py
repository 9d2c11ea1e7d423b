"""Splits a source for `data.validation_fraction`. Stored runs depend on where."""

from fractions import Fraction
from math import ceil

import numpy as np

from unified_trainer.data.store import TokenStore


def train_size(total: int, fraction: float | None) -> int:
    """Return how many of `total` items are not held out. Exact fractions keep rounding out of it."""
    return total - ceil(total * Fraction(str(fraction or 0)))


def end_of_training(store: TokenStore, fraction: float | None, seq_len: int) -> int:
    """Return the index of the first token that is held out.

    Examples are held out by record. In plain text, the cut moves back to the start of its document, unless
    that is further than both a row and the held-out length: with 500 tokens held out, by at most 500.
    """
    if store.origins is not None:
        origins = store.origins
        kept = train_size(len(store.ends), fraction)
        if (origins[0] != origins[-1]).any():  # The records of a JSON array may all lie on one line.
            while 0 < kept < len(origins) and (origins[kept] == origins[kept - 1]).all():
                kept -= 1
        return int(store.ends[kept - 1]) if kept else 0
    total = len(store.tokens)
    end = train_size(total, fraction)
    complete = int(np.searchsorted(store.ends, end, "right"))
    start = int(store.ends[complete - 1]) if complete else 0
    return start if start and end - start <= max(total - end, seq_len) else end
