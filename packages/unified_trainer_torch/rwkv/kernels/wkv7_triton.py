"""WKV7 in chunks, as matrix products on tensor cores. `unified_trainer.models.wkv7` has the algebra.

One program is one head of one row. The large products take operands of the type `PRODUCT`, and add in fp32.
The state, the decays and the triangular solve stay in fp32.
"""

from typing import Any

import torch
import triton
import triton.language as tl

CHUNK = tl.constexpr(16)
"""As in `wkv7.h`, whose layouts and argument order these kernels share."""


@triton.jit
def _product(x: tl.tensor, y: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    return tl.dot(x.to(PRODUCT), y.to(PRODUCT), input_precision="ieee")


@triton.jit
def _solve(x: tl.tensor, y: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    """A product of fp32 operands. Beside bf16 it runs on tensor cores too, as three TF32 products."""
    if tl.float32 == PRODUCT:
        result = tl.dot(x, y, input_precision="ieee")
    else:
        result = tl.dot(x, y, input_precision="tf32x3")
    return result


@triton.jit
def _load(pointer: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointer + at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _locate(
    index: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    reset: tl.tensor,
    N: tl.constexpr,
    RESETS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Where a chunk lies, which of its steps exist, and how many resets each step has behind it."""
    task, steps = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK) + index * CHUNK
    token = task // heads * tokens + steps
    at = (token[:, None] * heads + task % heads) * N + tl.arange(0, N)[None, :]
    resets = tl.zeros([CHUNK], tl.int32)
    if RESETS:
        resets = tl.load(reset + token, mask=steps < tokens, other=0).to(tl.int32)
    return at, (steps < tokens)[:, None], tl.cumsum(resets, 0)


@triton.jit
def _saved(index: tl.tensor, tokens: tl.tensor, N: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where a chunk's state and its u lie."""
    start = (tl.program_id(0).to(tl.int64) * tl.cdiv(tokens, CHUNK) + index) * ((N + CHUNK) * N)
    channels = tl.arange(0, N)[None, :]
    return start + tl.arange(0, N)[:, None] * N + channels, start + (tl.arange(0, CHUNK) + N)[
        :, None
    ] * N + channels


@triton.jit
def _masks(document: tl.tensor) -> tuple[tl.tensor, ...]:
    """Pairs of steps in one document, with and without the diagonal; the steps of the first and the last."""
    steps, same = tl.arange(0, CHUNK), document[:, None] == document[None, :]
    upto, before = same & (steps[:, None] >= steps[None, :]), same & (steps[:, None] > steps[None, :])
    return upto, before, (document == 0)[:, None], (document == tl.max(document, 0))[:, None]


@triton.jit
def _scaled(
    r: tl.tensor, w: tl.tensor, k: tl.tensor, a: tl.tensor, b: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, ...]:
    log_decay = tl.where(inside, -tl.exp(_load(w, at, inside)), 0.0)
    c = tl.cumsum(log_decay, 0)
    R, A = _load(r, at, inside) * tl.exp(c), _load(a, at, inside) * tl.exp(c - log_decay)
    return log_decay, c, R, A, _load(k, at, inside) * tl.exp(-c), _load(b, at, inside) * tl.exp(-c)


@triton.jit
def _pairs(
    R: tl.tensor, A: tl.tensor, K: tl.tensor, B: tl.tensor, upto: tl.tensor, before: tl.tensor,
    PRODUCT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    AB = tl.where(before, _product(A, tl.trans(B), PRODUCT), 0.0)
    AK = tl.where(before, _product(A, tl.trans(K), PRODUCT), 0.0)
    RB = tl.where(upto, _product(R, tl.trans(B), PRODUCT), 0.0)
    RK = tl.where(upto, _product(R, tl.trans(K), PRODUCT), 0.0)
    return AB, AK, RB, RK


@triton.jit
def _invert(lower: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    """(I - lower)^-1, in blocks that double."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, lower, 0.0))
    for level in tl.static_range(1, 4):
        between = tl.where(((rows ^ columns) >> level) == 1, lower, 0.0)
        inverse += _solve(_solve(inverse, between, PRODUCT), inverse, PRODUCT)
    return inverse


@triton.jit
def wkv7_forward(
    tokens: tl.tensor, heads: tl.tensor,
    r: tl.tensor, w: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor,
    reset: tl.tensor, state: tl.tensor, y: tl.tensor, end_state: tl.tensor, saved: tl.tensor,
    N: tl.constexpr, PRODUCT: tl.constexpr, RESETS: tl.constexpr, SAVE: tl.constexpr,
) -> None:  # fmt: skip
    square = (tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[:, None]) * N + tl.arange(0, N)[None, :]
    S = tl.load(state + square)
    for index in range(0, tl.cdiv(tokens, CHUNK)):
        at, inside, document = _locate(index, tokens, heads, reset, N, RESETS)
        upto, before, first, last = _masks(document)
        log_decay, _, R, A, K, B = _scaled(r, w, k, a, b, at, inside)
        V = _load(v, at, inside)

        AB, AK, RB, RK = _pairs(R, A, K, B, upto, before, PRODUCT)
        given = tl.where(first, _product(A, tl.trans(S), PRODUCT), 0.0) + _product(AK, V, PRODUCT)
        U = _solve(_invert(AB, PRODUCT), given, PRODUCT)
        Y = tl.where(first, _product(R, tl.trans(S), PRODUCT), 0.0)
        tl.store(y + at, Y + _product(RB, U, PRODUCT) + _product(RK, V, PRODUCT), mask=inside)
        if SAVE:
            state_at, u_at = _saved(index, tokens, N)
            tl.store(saved + state_at, S)
            tl.store(saved + u_at, U)

        S = tl.where(tl.max(document, 0) == 0, S, 0.0)
        S += _product(tl.trans(U), tl.where(last, B, 0.0), PRODUCT)
        S += _product(tl.trans(V), tl.where(last, K, 0.0), PRODUCT)
        S *= tl.exp(tl.sum(log_decay, 0))[None, :]
    tl.store(end_state + square, S)


@triton.jit
def wkv7_backward(
    tokens: tl.tensor, heads: tl.tensor,
    r: tl.tensor, w: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor,
    reset: tl.tensor, saved: tl.tensor, dy: tl.tensor, d_end_state: tl.tensor,
    dr: tl.tensor, dw: tl.tensor, dk: tl.tensor, dv: tl.tensor, da: tl.tensor, db: tl.tensor,
    d_state: tl.tensor,
    N: tl.constexpr, PRODUCT: tl.constexpr, RESETS: tl.constexpr,
) -> None:  # fmt: skip
    square = (tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[:, None]) * N + tl.arange(0, N)[None, :]
    G = tl.load(d_end_state + square)
    for done in range(0, tl.cdiv(tokens, CHUNK)):
        index = tl.cdiv(tokens, CHUNK) - 1 - done
        at, inside, document = _locate(index, tokens, heads, reset, N, RESETS)
        upto, before, first, last = _masks(document)
        log_decay, c, R, A, K, B = _scaled(r, w, k, a, b, at, inside)
        V = _load(v, at, inside)
        state_at, u_at = _saved(index, tokens, N)
        S, U, dY = tl.load(saved + state_at), tl.load(saved + u_at), _load(dy, at, inside)
        G *= tl.exp(tl.sum(log_decay, 0))[None, :]

        AB, AK, RB, RK = _pairs(R, A, K, B, upto, before, PRODUCT)
        dU = tl.where(last, _product(B, tl.trans(G), PRODUCT), 0.0) + _product(tl.trans(RB), dY, PRODUCT)
        H = _solve(tl.trans(_invert(AB, PRODUCT)), dU, PRODUCT)
        dV = tl.where(last, _product(K, tl.trans(G), PRODUCT), 0.0)
        dV += _product(tl.trans(RK), dY, PRODUCT) + _product(tl.trans(AK), H, PRODUCT)
        tl.store(dv + at, dV, mask=inside)

        dAB = tl.where(before, _product(H, tl.trans(U), PRODUCT), 0.0)
        dAK = tl.where(before, _product(H, tl.trans(V), PRODUCT), 0.0)
        dRB = tl.where(upto, _product(dY, tl.trans(U), PRODUCT), 0.0)
        dRK = tl.where(upto, _product(dY, tl.trans(V), PRODUCT), 0.0)
        dY, H = tl.where(first, dY, 0.0), tl.where(first, H, 0.0)  # What reaches the incoming state
        dR = _product(dY, S, PRODUCT) + _product(dRB, B, PRODUCT) + _product(dRK, K, PRODUCT)
        dA = _product(H, S, PRODUCT) + _product(dAB, B, PRODUCT) + _product(dAK, K, PRODUCT)
        dB = tl.where(last, _product(U, G, PRODUCT), 0.0)
        dB += _product(tl.trans(dAB), A, PRODUCT) + _product(tl.trans(dRB), R, PRODUCT)
        dK = tl.where(last, _product(V, G, PRODUCT), 0.0)
        dK += _product(tl.trans(dAK), A, PRODUCT) + _product(tl.trans(dRK), R, PRODUCT)
        tl.store(dr + at, dR * tl.exp(c), mask=inside)
        tl.store(da + at, dA * tl.exp(c - log_decay), mask=inside)
        tl.store(db + at, dB * tl.exp(-c), mask=inside)
        tl.store(dk + at, dK * tl.exp(-c), mask=inside)

        G = tl.where(tl.max(document, 0) == 0, G, 0.0)
        G += _product(tl.trans(dY), R, PRODUCT) + _product(tl.trans(H), A, PRODUCT)
        added = B * dB + K * dK - R * dR  # The running sum of `wkv7.h`
        running = tl.sum(G * S, 0)[None, :] + tl.cumsum(added - A * dA, 0) - added
        tl.store(dw + at, log_decay * running, mask=inside)
    tl.store(d_state + square, G)


def options(head_size: int) -> dict[str, int]:
    """One stage: prefetching a saved state would not fit the shared memory of smaller cards."""
    return {"num_warps": 8 if head_size > 64 else 4, "num_stages": 1}


def call(name: str, rows: int, tokens: int, heads: int, *tensors: Any) -> None:
    """Takes what the C++ libraries take."""
    r, reset = tensors[0], tensors[6]
    product = tl.bfloat16 if r.dtype == torch.bfloat16 and r.is_cuda else tl.float32
    constants = {"N": r.shape[-1], "PRODUCT": product, "RESETS": reset is not None, **options(r.shape[-1])}
    with torch.cuda.device(r.device if r.is_cuda else -1):
        if name == "wkv7_forward":
            wkv7_forward[(rows * heads,)](tokens, heads, *tensors, SAVE=tensors[-1] is not None, **constants)
        else:
            wkv7_backward[(rows * heads,)](tokens, heads, *tensors[:-1], **constants)
