"""Arithmetic that gives the same bits on every machine. Archives depend on it, so it can never change.

It uses fp32 addition, multiplication, division and square root, which IEEE 754 defines to the last bit,
each in a fixed order and never fused. Matrix products are of integers, so their order does not matter.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

NORM = 32000
"""The length to which each vector of a product is scaled before it is rounded.

Each element then fits 16 bits, and by Cauchy-Schwarz every partial sum fits 31.
"""
TOTAL = (1 << 24) - 256
"""The sum of the frequencies. The coder adds 1 to each, and reaches its 24 bits."""


def in_order(terms: Floats, axis: int) -> Floats:
    """Sum from the first term to the last. `np.sum` may choose its own order."""
    first, *rest = np.moveaxis(terms, axis, 0)
    return sum(rest, first)


def total(x: Floats) -> Floats:
    """Sum over the last axis, and keep it: 16 running sums side by side, then folded in halves."""
    padded = np.concatenate([x, np.zeros((*x.shape[:-1], -x.shape[-1] % 16), np.float32)], -1)
    lanes = in_order(padded.reshape(*x.shape[:-1], -1, 16), -2)
    for half in (8, 4, 2, 1):
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes


def exp(x: Floats) -> Floats:
    """Compute exp as 2^n times a series. The bounds keep every result far from the subnormal numbers."""
    x = np.clip(x, np.float32(-30), np.float32(30))
    n = np.rint(x * np.float32(1.442695))
    rest = x - n * np.float32(0.6931472)
    series = np.full_like(x, 1 / 720)
    for term in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = series * rest + np.float32(term)
    return series * ((n.astype(np.int32) + 127) << 23).view(np.float32)


def sigmoid(x: Floats) -> Floats:
    return np.float32(1) / (1 + exp(-x))


def tanh(x: Floats) -> Floats:
    return 2 * sigmoid(2 * x) - 1


def standardize(x: Floats, eps: float) -> Floats:
    centred = x - total(x) / x.shape[-1]
    return centred * (1 / np.sqrt(total(centred * centred) / x.shape[-1] + np.float32(eps)))


def unit_length(x: Floats) -> Floats:
    length: Floats = np.maximum(np.sqrt(total(x * x)), np.float32(1e-12))
    return x * (np.float32(1) / length)


@dataclass(frozen=True)
class Rounded:
    """Rows of 16-bit integers, each with a scale."""

    integers: NDArray[np.int16]
    scales: Floats

    @classmethod
    def from_floats(cls, rows: Floats) -> "Rounded":
        length = np.sqrt(total(rows * rows) + np.float32(1e-20))
        return cls(np.rint(rows * (NORM / length)).astype(np.int16), length / NORM)


def product(x: Floats, matrix: Rounded) -> Floats:
    """Multiply x by the transposed matrix. In float64, any BLAS gets these integers exactly."""
    rows = Rounded.from_floats(x)
    exact = rows.integers.astype(np.float64) @ matrix.integers.astype(np.float64).T
    return exact.astype(np.float32) * rows.scales * matrix.scales.T


def frequencies(logits: Floats) -> NDArray[Any]:
    """Return integers, as float64, that add up to `TOTAL` in each row. The likeliest byte gets the rest."""
    odds = exp(logits - logits.max(-1, keepdims=True))
    counts = np.floor(odds * ((TOTAL - 256) / total(odds))).astype(np.float64)
    counts[np.arange(len(counts)), logits.argmax(-1)] += TOTAL - counts.sum(-1)
    return counts
