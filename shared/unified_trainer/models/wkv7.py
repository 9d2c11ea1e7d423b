"""RWKV-7's recurrence in its chunked form, and the state of a layer, on the arrays of any framework.

Per head, with d = exp(-exp(w)) and a state S of [value channel, key channel], a step is

    u = S a        S' = S diag(d) + u b^T + v k^T        y = S' r

Within a chunk, let c be the running sum of log d. With the steps as the rows of R = r e^c, A = a e^c / d,
K = k e^-c, B = b e^-c and V = v, the whole chunk is a few matrix products:

    U = (I - before(A B^T))^-1 (A S^T + before(A K^T) V)
    Y = R S^T + upto(R B^T) U + upto(R K^T) V
    S' = (S + U^T B + V^T K) diag(e^c of the last step)

`upto` keeps the lower triangle, and `before` that without its diagonal. Only U and S go chunk by
chunk. A reset cuts the pairs of steps that it parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unified_trainer.models.chunks import Array, Scan, from_chunks, in_chunks, invert
from unified_trainer.models.chunks import transposed as _t

CHUNK = 16
MAX_W = 1.0
"""Up to this w, e^-c stays below 1e19 in such a chunk, far inside fp32."""
MODEL_CHUNK = 32
"""The model's w is below -0.5, which allows longer chunks. They take as long, in far fewer operations."""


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
    """Return y and the last state. `xp` is the framework's array module, and `steps` its `arange` of a chunk.

    `inputs` are r, w, k, v, a and b, as [rows, tokens, heads, head size] and of the state's type.
    `reset` is [rows, tokens], and true where a step starts from a zero state.
    """
    r, w, k, v, a, b = inputs
    tokens = r.shape[1]
    if tokens == 1 and reset is None:  # Generation
        r, d, k, v, a, b = (x[:, 0, :, None] for x in (r, xp.exp(-xp.exp(w)), k, v, a, b))
        state = state * d + (state @ _t(a)) * b + _t(v) * k
        return (r @ _t(state)).swapaxes(1, 2), state
    r, log_decay, k, v, a, b = (in_chunks(xp, x, len(steps)) for x in (r, -xp.exp(w), k, v, a, b))
    c = xp.cumsum(log_decay, -2)
    growth, decay = xp.exp(-c), xp.exp(c[..., -1:, :])
    r, a, k, b = r * xp.exp(c), a * xp.exp(c - log_decay), k * growth, b * growth

    upto, before = steps[:, None] >= steps, steps[:, None] > steps
    if reset is not None:
        document = xp.cumsum(in_chunks(xp, reset[..., None, None] * 1, len(steps)), -2)
        same = document == _t(document)
        upto, before = upto & same, before & same
    ab, ak, rb, rk = (a @ _t(b)) * before, (a @ _t(k)) * before, (r @ _t(b)) * upto, (r @ _t(k)) * upto
    k, b = k * decay, b * decay
    if reset is not None:
        first, last = document == 0, document == document[..., -1:, :]
        r, a, k, b, decay = r * first, a * first, k * last, b * last, decay * first[..., -1:, :]
    inverse = invert(ab, steps)

    def advance(state: Array, chunk: Sequence[Array]) -> tuple[Array, tuple[Array, Array]]:
        a, u_local, v, b_and_k, decay = chunk
        u = a @ _t(state) + u_local
        return state * decay + _t(xp.concatenate([u, v], -2)) @ b_and_k, (state, u)

    chunks = inverse @ a, inverse @ ak @ v, v, xp.concatenate([b, k], -2), decay
    state, (starts, u) = scan(advance, state, chunks)
    return from_chunks(r @ _t(starts) + rb @ u + rk @ v, tokens), state
