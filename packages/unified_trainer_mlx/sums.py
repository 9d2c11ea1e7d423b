"""A sum over a vocabulary that keeps its small terms."""

import mlx.core as mx

_TERMS = 512
"""The terms in each first sum: about the square root of a vocabulary's size."""


def total(x: mx.array) -> mx.array:
    """Sum the last axis in two rounds, of which the first is a product, since that is fast on a CPU.

    There, `sum` and some BLAS add one term after another, so the small ones would vanish beside the sum.
    """
    if missing := -x.shape[-1] % _TERMS:
        x = mx.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, missing)])
    groups = x.reshape(-1, _TERMS) @ mx.ones((_TERMS, 1))
    return groups.reshape(*x.shape[:-1], x.shape[-1] // _TERMS).sum(-1)
