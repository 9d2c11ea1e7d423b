"""A loop over chunks whose gradient takes time and memory in proportion to their number."""

import mlx.core as mx

from unified_trainer.models.chunks import scan_by_loop

_MAX_PARTS = 8
"""The most parts of one `mx.split`. Over ten become slices, whose gradients are as large as the array."""


def unstack(x: mx.array, axis: int = 0) -> list[mx.array]:
    """Split along an axis, in rounds of few parts. The gradient of each round is one concatenation."""
    if (count := x.shape[axis]) == 1:
        return [x.squeeze(axis)]
    size = -(-count // _MAX_PARTS)
    return [one for part in mx.split(x, list(range(size, count, size)), axis) for one in unstack(part, axis)]


SCAN = scan_by_loop(mx.stack, unstack)
