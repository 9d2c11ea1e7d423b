"""RWKV-7's recurrence in its chunked form, and the state of a layer, on the arrays of any framework.

Per head, with d = exp(-exp(w)) and a state S of [value channel, key channel], a step is

    u = S a        S' = S diag(d) + u b^T + v k^T        y = S' r

Within a chunk, let c be the running sum of log d. With the steps as the rows of R = r e^c, A = a e^c / d,
K = k e^-c, B = b e^-c and V = v, the whole chunk is a few matrix products:

    U = (I - before(A B^T))^-1 (A S^T + before(A K^T) V)
    Y = R S^T + upto(R B^T) U + upto(R K^T) V
    S' = (S + U^T B + V^T K) diag(e^c of the last step)

`upto` keeps the lower triangle, and `before` that without its diagonal. Only the terms in S go chunk by
chunk. A reset cuts the pairs of steps that it parts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

CHUNK = 16
MAX_W = 1.0
"""Up to this w, e^-c stays below 1e19, far inside fp32. The model's w is below -0.5."""

Array = Any
Scan = Callable[[Callable[[Array, Any], tuple[Array, Any]], Array, Any], tuple[Array, Any]]
"""Like `jax.lax.scan`, over a tuple of arrays."""


@dataclass
class RecurrentState:
    """The cache of one of RWKV-7's layers. None stands for zeros."""

    last_input: Array | None = None
    matrix: Array | None = None
    """The time mix's state S, as [rows, heads, head size, head size]."""


def token_shift(xp: Any, x: Array, before: Array | None, reset: Array | None) -> Array:
    """Return each token's predecessor minus itself. `before` precedes the first, and a reset gives zero."""
    previous = xp.concatenate([xp.zeros_like(x[:, :1]) if before is None else before, x[:, :-1]], 1)
    return (previous if reset is None else xp.where(reset[..., None], 0, previous)) - x


def chunked_wkv7(
    xp: Any, scan: Scan, steps: Array, inputs: Sequence[Array], state: Array, reset: Array | None
) -> tuple[Array, Array]:
    """Return y and the last state. `xp` is the framework's array module, and `steps` its `arange(CHUNK)`.

    `inputs` are r, w, k, v, a and b, as [rows, tokens, heads, head size] and of the state's type.
    `reset` is [rows, tokens], and true where a step starts from a zero state.
    """
    r, w, k, v, a, b = inputs
    rows, tokens, heads, size = r.shape
    if tokens == 1 and reset is None:  # Generation
        r, d, k, v, a, b = (x[:, 0, :, None] for x in (r, xp.exp(-xp.exp(w)), k, v, a, b))
        state = state * d + (state @ _t(a)) * b + _t(v) * k
        return (r @ _t(state)).swapaxes(1, 2), state
    r, log_decay, k, v, a, b = (_in_chunks(xp, x) for x in (r, -xp.exp(w), k, v, a, b))
    c = xp.cumsum(log_decay, -2)
    growth, decay = xp.exp(-c), xp.exp(c[..., -1:, :])
    r, a, k, b = r * xp.exp(c), a * xp.exp(c - log_decay), k * growth, b * growth

    upto, before = steps[:, None] >= steps, steps[:, None] > steps
    if reset is not None:
        document = xp.cumsum(_in_chunks(xp, reset[..., None, None] * 1), -2)
        same = document == _t(document)
        upto, before = upto & same, before & same
    ab, ak, rb, rk = (a @ _t(b)) * before, (a @ _t(k)) * before, (r @ _t(b)) * upto, (r @ _t(k)) * upto
    k, b = k * decay, b * decay
    if reset is not None:
        first, last = document == 0, document == document[..., -1:, :]
        r, a, k, b, decay = r * first, a * first, k * last, b * last, decay * first[..., -1:, :]
    inverse = _invert(ab, steps)

    def advance(state: Array, chunk: Sequence[Array]) -> tuple[Array, tuple[Array, Array]]:
        r, a, u_local, b, k, v, decay = chunk
        u = a @ _t(state) + u_local
        return state * decay + _t(u) @ b + _t(v) @ k, (r @ _t(state), u)

    state, (y, u) = scan(advance, state, (r, inverse @ a, inverse @ ak @ v, b, k, v, decay))
    y = y + rb @ u + rk @ v
    return y.swapaxes(0, 1).swapaxes(2, 3).reshape(rows, -1, heads, size)[:, :tokens], state


def scan_by_loop(stack: Callable[[list[Array]], Array], unstack: Callable[[Array], Sequence[Array]]) -> Scan:
    """Return a scan for a framework that has none of its own."""

    def scan(advance: Callable[..., Any], state: Array, chunks: Sequence[Array]) -> tuple[Array, Any]:
        outputs = []
        for chunk in zip(*map(unstack, chunks), strict=True):
            state, output = advance(state, chunk)
            outputs.append(output)
        return state, [stack(list(parts)) for parts in zip(*outputs, strict=True)]

    return scan


def _in_chunks(xp: Any, x: Array) -> Array:
    """Reshape to [chunks, rows, heads, CHUNK, head size]. The padding leaves the state as it is."""
    rows, tokens, heads, size = x.shape
    if tokens % CHUNK:
        x = xp.concatenate(
            [x, xp.broadcast_to(xp.zeros_like(x[:, :1]), (rows, -tokens % CHUNK, heads, size))], 1
        )
    return x.reshape(rows, -1, CHUNK, heads, size).swapaxes(2, 3).swapaxes(0, 1)


def _invert(lower: Array, steps: Array) -> Array:
    """Return (I - lower)^-1, in blocks that double. A power series would cancel badly where keys repeat."""
    apart = steps[:, None] ^ steps
    inverse = (apart == 0) + lower * (apart == 1)
    for level in range(1, CHUNK.bit_length() - 1):
        inverse = inverse + inverse @ (lower * (apart >> level == 1)) @ inverse
    return inverse


def _t(x: Array) -> Array:
    return x.swapaxes(-1, -2)
