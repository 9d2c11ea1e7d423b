"""The rows of an embedding or a head that a base never trained, and the first values of new ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

NEAR = 0.04
"""Rows count as equal within this fraction of a typical row's length.

SmolLM2-135M's untrained chat tokens lie within 0.03 of other rows, and Granite 4's trained ones at 0.06.
"""
_CHUNK = 4096
"""The number of rows that are converted to fp32 at a time."""

NewTokens = Mapping[int, Sequence[int]]
"""The ids of new tokens, each with those that its text had before."""


def untrained_rows(matrix: NDArray[Any], used: NDArray[Any], added: NDArray[Any]) -> set[int]:
    """Return the ids among `used` whose rows are about zero, or equal to another's.

    Weight decay and the softmax move unused rows a little, so for those that are `added` to a tokenizer, as a
    template's are, it is enough to lie near another. Comparing all ids so would take minutes.
    """
    squares = np.concatenate([np.square(rows).sum(1) for _, rows in _in_fp32(matrix)])
    limit = NEAR**2 * np.median(squares)
    _, groups, sizes = np.unique(squares, return_inverse=True, return_counts=True)
    found = set(used[squares[used] <= limit].tolist())
    first: dict[bytes, int] = {}
    for row in np.flatnonzero(np.isin(groups, groups[used]) & (sizes[groups] > 1)).tolist():
        if (twin := first.setdefault(matrix[row].tobytes(), row)) != row:
            found |= {row, twin}
    ids = np.intersect1d(used, added)
    chosen = matrix[ids].astype(np.float32)
    for start, rows in _in_fp32(matrix) if len(ids) else ():
        others = np.arange(start, start + len(rows))
        distances = squares[ids, None] + squares[others] - 2 * chosen @ rows.T
        found.update(ids[((distances <= limit) & (ids[:, None] != others)).any(1)].tolist())
    return found & set(used.tolist())


def new_rows(matrix: NDArray[Any], tokens: NewTokens) -> dict[int, NDArray[np.float32]]:
    """Return each new token's row: the mean of those that spelled its text, or else of all."""
    rows = {token: matrix[list(ids)].astype(np.float32).mean(0) for token, ids in tokens.items() if ids}
    if len(rows) < len(tokens):
        mean = np.sum([chunk.sum(0) for _, chunk in _in_fp32(matrix)], 0) / len(matrix)
        rows = dict.fromkeys(tokens, mean) | rows
    return rows


def _in_fp32(matrix: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.float32]]]:
    for start in range(0, len(matrix), _CHUNK):
        yield start, np.ascontiguousarray(matrix[start : start + _CHUNK], np.float32)
