"""What a tuned initial state adds to RWKV-7's recurrence in rows of several documents, on any framework.

A kernel starts each document from zero. The recurrence is linear in its state, so the rest can be added:
the tuned state S0 as the steps S' = S diag(d) + (S a) b^T carry it on from each document's start.

In the terms of `wkv7.py`, with c counted from the start of the chunk or of the document, whichever is later:

    A' = (I - before(A B^T))^-1 A
    Y = (R + upto(R B^T) A') S^T
    S' = S (I + A'^T B) diag(e^c of the last step)

S is the state before the chunk for the steps up to its first reset, and S0 for all others.
"""

from collections.abc import Sequence
from typing import Any

from unified_trainer.models.chunks import Array, Scan, from_chunks, in_chunks, invert
from unified_trainer.models.chunks import transposed as _t
from unified_trainer.models.wkv7 import MODEL_CHUNK


def carry_initial_state(
    xp: Any, scan: Scan, inputs: Sequence[Array], initial: Array, reset: Array
) -> tuple[Array, Array]:
    """Return what `initial`, [heads, value channel, key channel], adds to y and to the last state.

    `inputs` are r, w, a and b, as [rows, tokens, heads, head size] in fp32. `reset` is [rows, tokens].
    """
    r, w, a, b = inputs
    rows, tokens = reset.shape
    r, log_decay, a, b = (in_chunks(xp, x, MODEL_CHUNK) for x in (r, -xp.exp(w), a, b))
    document = xp.cumsum(in_chunks(xp, reset[..., None, None] * 1, MODEL_CHUNK), -2)
    steps = xp.cumsum(xp.ones_like(document[0, 0, 0, :, 0]), 0) - 1
    same = document == _t(document)
    upto, before = same & (steps[:, None] >= steps), same & (steps[:, None] > steps)
    first, last = document == 0, document == document[..., -1:, :]

    c = (upto * xp.ones_like(r[:1, :1, :1, :1, :1])) @ log_decay
    r, a, b, decay = r * xp.exp(c), a * xp.exp(c - log_decay), b * xp.exp(-c), xp.exp(c[..., -1:, :])
    a = invert((a @ _t(b)) * before, steps) @ a
    readout = r + ((r @ _t(b)) * upto) @ a
    change = _t(a * last) @ b

    def advance(state: Array, chunk: Sequence[Array]) -> tuple[Array, tuple[Array]]:
        readout, change, decay, goes_on = chunk
        start = xp.where(goes_on, state, initial)
        return (start + start @ change) * decay, (readout @ _t(state),)

    state = xp.broadcast_to(initial, (rows, *initial.shape))
    state, (carried,) = scan(advance, state, (readout, change, decay, first[..., -1:, :]))
    return from_chunks(xp.where(first, carried, readout @ _t(initial)), tokens), state
