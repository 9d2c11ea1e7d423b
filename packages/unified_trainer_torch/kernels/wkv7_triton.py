"""WKV7 in chunks, as matrix products on tensor cores. `unified_trainer.models.wkv7` has the algebra.

One program is one head of one row. The large products take operands of dtype `PRODUCT`, and add in fp32.
The state and the decays stay in fp32. What the backward pass needs is saved in `PRODUCT`.
"""

from typing import Any

import torch
import triton
import triton.language as tl

CHUNK = tl.constexpr(16)
"""The chunk length of `wkv7.h`, whose arguments these kernels share. Only what they save differs."""
_UNSPECIALIZED = ["tokens", "heads", "has_resets"]
"""The arguments that cause no recompiling, so the program that passed its trial is the one that runs."""


@triton.jit
def _product(x: tl.tensor, y: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    return tl.dot(x.to(PRODUCT), y.to(PRODUCT), input_precision="ieee")


@triton.jit
def _solve(x: tl.tensor, y: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    """Multiply fp32 operands. Beside bf16, TF32 is exact enough, and runs on tensor cores."""
    if tl.float32 == PRODUCT:
        result = tl.dot(x, y, input_precision="ieee")
    else:
        result = tl.dot(x, y, input_precision="tf32")
    return result


@triton.jit
def _load(pointer: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointer + at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _locate(
    index: tl.tensor, tokens: tl.tensor, heads: tl.tensor, reset: tl.tensor, has_resets: tl.tensor,
    N: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return a chunk's offsets, which of its steps exist, and how many resets precede each step."""
    task, steps = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK) + index * CHUNK
    token = task // heads * tokens + steps
    at = (token[:, None] * heads + task % heads) * N + tl.arange(0, N)[None, :]
    resets = tl.load(reset + token, mask=steps < tokens * has_resets, other=0).to(tl.int32)
    return at, (steps < tokens)[:, None], tl.cumsum(resets, 0)


@triton.jit
def _saved(index: tl.tensor, tokens: tl.tensor, N: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the offsets of what is saved for a chunk: its state, its U, and the inverse that gave U."""
    size: tl.constexpr = (N + CHUNK) * N + CHUNK * CHUNK
    start = (tl.program_id(0).to(tl.int64) * tl.cdiv(tokens, CHUNK) + index) * size
    steps, channels = tl.arange(0, CHUNK), tl.arange(0, N)
    state_at = start + channels[:, None] * N + channels[None, :]
    u_at = start + (N + steps[:, None]) * N + channels[None, :]
    return state_at, u_at, start + (N + CHUNK) * N + steps[:, None] * CHUNK + steps[None, :]


@triton.jit
def _masks(document: tl.tensor) -> tuple[tl.tensor, ...]:
    """Mask the pairs in one document, with and without the diagonal, and the first and last document."""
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
    """Return (I - lower)^-1, computed in blocks that double."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, lower, 0.0))
    for level in tl.static_range(1, 4):
        between = tl.where(((rows ^ columns) >> level) == 1, lower, 0.0)
        inverse += _solve(_solve(inverse, between, PRODUCT), inverse, PRODUCT)
    return inverse


@triton.jit
def _through_pairs(
    V: tl.tensor, K: tl.tensor, A: tl.tensor, R: tl.tensor, H: tl.tensor, dY: tl.tensor, G: tl.tensor,
    upto: tl.tensor, before: tl.tensor, last: tl.tensor, PRODUCT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return what writing V at K adds to the gradients of K, A and R. U is written at B likewise."""
    dAK = tl.where(before, _product(H, tl.trans(V), PRODUCT), 0.0)
    dRK = tl.where(upto, _product(dY, tl.trans(V), PRODUCT), 0.0)
    dK = tl.where(last, _product(V, G, PRODUCT), 0.0)
    dK += _product(tl.trans(dAK), A, PRODUCT) + _product(tl.trans(dRK), R, PRODUCT)
    return dK, _product(dAK, K, PRODUCT), _product(dRK, K, PRODUCT)


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "save"])
def wkv7_forward(
    tokens: tl.tensor, heads: tl.tensor,
    r: tl.tensor, w: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor,
    reset: tl.tensor, state: tl.tensor, y: tl.tensor, end_state: tl.tensor, saved: tl.tensor,
    has_resets: tl.tensor, save: tl.tensor, N: tl.constexpr, PRODUCT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    square = (tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[:, None]) * N + tl.arange(0, N)[None, :]
    S = tl.load(state + square)
    for index in tl.range(0, tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        at, inside, document = _locate(index, tokens, heads, reset, has_resets, N)
        upto, before, first, last = _masks(document)
        log_decay, _, R, A, K, B = _scaled(r, w, k, a, b, at, inside)
        V = _load(v, at, inside)

        AB, AK, RB, RK = _pairs(R, A, K, B, upto, before, PRODUCT)
        given = tl.where(first, _product(A, tl.trans(S), PRODUCT), 0.0) + _product(AK, V, PRODUCT)
        inverse = _invert(AB, PRODUCT)
        U = _solve(inverse, given, PRODUCT)
        Y = tl.where(first, _product(R, tl.trans(S), PRODUCT), 0.0)
        tl.store(y + at, Y + _product(RB, U, PRODUCT) + _product(RK, V, PRODUCT), mask=inside)
        if save != 0:
            state_at, u_at, inverse_at = _saved(index, tokens, N)
            tl.store(saved + state_at, S)
            tl.store(saved + u_at, U)
            tl.store(saved + inverse_at, inverse)

        S = tl.where(tl.max(document, 0) == 0, S, 0.0)
        S += _product(tl.trans(U), tl.where(last, B, 0.0), PRODUCT)
        S += _product(tl.trans(V), tl.where(last, K, 0.0), PRODUCT)
        S *= tl.exp(tl.sum(log_decay, 0))[None, :]
    tl.store(end_state + square, S)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def wkv7_backward(
    tokens: tl.tensor, heads: tl.tensor,
    r: tl.tensor, w: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor,
    reset: tl.tensor, saved: tl.tensor, dy: tl.tensor, d_end_state: tl.tensor,
    dr: tl.tensor, dw: tl.tensor, dk: tl.tensor, dv: tl.tensor, da: tl.tensor, db: tl.tensor,
    d_state: tl.tensor, has_resets: tl.tensor, N: tl.constexpr, PRODUCT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    square = (tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[:, None]) * N + tl.arange(0, N)[None, :]
    G = tl.load(d_end_state + square)
    for done in tl.range(0, tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        index = tl.cdiv(tokens, CHUNK) - 1 - done
        at, inside, document = _locate(index, tokens, heads, reset, has_resets, N)
        upto, before, first, last = _masks(document)
        log_decay, c, R, A, K, B = _scaled(r, w, k, a, b, at, inside)
        R, A, K, B = R.to(PRODUCT), A.to(PRODUCT), K.to(PRODUCT), B.to(PRODUCT)
        dY = _load(dy, at, inside).to(PRODUCT)
        G *= tl.exp(tl.sum(log_decay, 0))[None, :]

        state_at, u_at, inverse_at = _saved(index, tokens, N)
        _, AK, RB, RK = _pairs(R, A, K, B, upto, before, PRODUCT)
        dU = tl.where(last, _product(B, tl.trans(G), PRODUCT), 0.0) + _product(tl.trans(RB), dY, PRODUCT)
        H = _product(tl.trans(tl.load(saved + inverse_at)), dU, PRODUCT).to(PRODUCT)
        dV = tl.where(last, _product(K, tl.trans(G), PRODUCT), 0.0)
        dV += _product(tl.trans(RK), dY, PRODUCT) + _product(tl.trans(AK), H, PRODUCT)
        tl.store(dv + at, dV, mask=inside)

        # Each gradient is stored as soon as it is complete, since registers are scarce.
        U, V = tl.load(saved + u_at), _load(v, at, inside)
        dB, dA, dR = _through_pairs(U, B, A, R, H, dY, G, upto, before, last, PRODUCT)
        tl.store(db + at, dB * tl.exp(-c), mask=inside)
        added = B * dB  # To the running sum of `wkv7.h`
        dK, more_dA, more_dR = _through_pairs(V, K, A, R, H, dY, G, upto, before, last, PRODUCT)
        tl.store(dk + at, dK * tl.exp(-c), mask=inside)
        added += K * dK

        S = tl.load(saved + state_at)
        dY, H = tl.where(first, dY, 0.0), tl.where(first, H, 0.0)  # What reaches the incoming state
        dR += more_dR + _product(dY, S, PRODUCT)
        tl.store(dr + at, dR * tl.exp(c), mask=inside)
        added -= R * dR
        dA += more_dA + _product(H, S, PRODUCT)
        tl.store(da + at, dA * tl.exp(c - log_decay), mask=inside)
        G = tl.where(tl.max(document, 0) == 0, G, 0.0)
        G += _product(tl.trans(dY), R, PRODUCT) + _product(tl.trans(H), A, PRODUCT)
        running = tl.sum(G * S, 0)[None, :] + tl.cumsum(added - A * dA, 0) - added
        tl.store(dw + at, log_decay * running, mask=inside)
    tl.store(d_state + square, G)


def product_type(r: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if r.dtype == torch.bfloat16 and r.is_cuda else torch.float32


def empty_saved(r: torch.Tensor) -> torch.Tensor:
    rows, tokens, heads, size = r.shape
    chunk = CHUNK.value
    shape = rows, heads, (tokens + chunk - 1) // chunk, (size + chunk) * size + chunk * chunk
    return r.new_empty(shape, dtype=product_type(r))


def settings(head_size: int, product: torch.dtype) -> dict[str, Any]:
    """Return the constants and the launch options.

    A second stage loads the next chunk early. It takes more shared memory, so only bf16 with heads of up
    to 64 gets one.
    """
    is_narrow = product == torch.bfloat16
    return {
        "N": head_size,
        "PRODUCT": tl.bfloat16 if is_narrow else tl.float32,
        "STAGES": 2 if is_narrow and head_size <= 64 else 1,
        "num_warps": 8 if head_size > 64 else 4,
        "num_stages": 1,
    }


def call(name: str, rows: int, tokens: int, heads: int, *tensors: Any) -> None:
    """Launch a kernel, with the arguments that the C++ libraries take."""
    r, w, k, v, a, b, reset, *rest, last = tensors
    constants = settings(r.shape[-1], product_type(r))
    # A pointer that is not used still needs its dtype.
    resets = r.new_empty(1, dtype=torch.bool) if reset is None else reset
    inputs, has_resets = (tokens, heads, r, w, k, v, a, b, resets, *rest), int(reset is not None)
    with torch.cuda.device(r.device if r.is_cuda else -1):
        if name == "wkv7_forward":
            saved = r.new_empty(1, dtype=product_type(r)) if last is None else last
            wkv7_forward[(rows * heads,)](*inputs, saved, has_resets, int(last is not None), **constants)
        else:
            wkv7_backward[(rows * heads,)](*inputs, has_resets, **constants)
