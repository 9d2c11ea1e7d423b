"""What the chunked forms of the recurrences share, on the arrays of any framework."""

from collections.abc import Callable, Sequence
from typing import Any

Array = Any
Scan = Callable[[Callable[[Array, Any], tuple[Array, Any]], Array, Any], tuple[Array, Any]]
"""Like `jax.lax.scan`, over a tuple of arrays."""


def scan_by_loop(stack: Callable[[list[Array]], Array], unstack: Callable[[Array], Sequence[Array]]) -> Scan:
    """Return a scan for a framework that has none of its own."""

    def scan(advance: Callable[..., Any], state: Array, chunks: Sequence[Array]) -> tuple[Array, Any]:
        outputs = []
        for chunk in zip(*map(unstack, chunks), strict=True):
            state, output = advance(state, chunk)
            outputs.append(output)
        return state, [stack(list(parts)) for parts in zip(*outputs, strict=True)]

    return scan


def in_chunks(xp: Any, x: Array, chunk: int) -> Array:
    """Reshape [rows, tokens, heads, size] to [chunks, rows, heads, chunk, size], padded with zeros."""
    rows, tokens, heads, size = x.shape
    if tokens % chunk:
        x = xp.concatenate(
            [x, xp.broadcast_to(xp.zeros_like(x[:, :1]), (rows, -tokens % chunk, heads, size))], 1
        )
    return x.reshape(rows, -1, chunk, heads, size).swapaxes(2, 3).swapaxes(0, 1)


def from_chunks(x: Array, tokens: int) -> Array:
    """Undo `in_chunks`."""
    _, rows, heads, _, size = x.shape
    return x.swapaxes(0, 1).swapaxes(2, 3).reshape(rows, -1, heads, size)[:, :tokens]


def invert(lower: Array, steps: Array) -> Array:
    """Return (I - lower)^-1, in blocks that double. A power series would cancel badly where keys repeat."""
    apart = steps[:, None] ^ steps
    inverse = (apart == 0) + lower * (apart == 1)
    for level in range(1, len(steps).bit_length() - 1):
        inverse = inverse + inverse @ (lower * (apart >> level == 1)) @ inverse
    return inverse


def transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)
