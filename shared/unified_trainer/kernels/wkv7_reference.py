"""RWKV-7's recurrence and its gradients by their definitions, in NumPy's float64, one token at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unified_trainer.kernels.operators import Array
from unified_trainer.utils.dtypes import numpy_dtype

RESULTS = ("y", "the last state", *(f"the gradient of {name}" for name in (*"rwkvab", "the first state")))
"""What a path returns, in order."""
_ROWS, _TOKENS, _HEADS = 2, 150, 2


class Wkv7Problem(NamedTuple):
    """The arguments of RWKV-7's recurrence, and the gradients of its two outputs."""

    inputs: list[Array]
    """r, w, k, v, a and b."""
    state: Array
    reset: Array
    dy: Array
    d_state: Array


Wkv7Path = Callable[[Wkv7Problem], list[Array]]
"""A function that returns y and the last state, and then the gradients of the inputs and the first state."""


def make_problem(dtype: str, size: int = 64) -> Wkv7Problem:
    """Return inputs in the model's ranges that the type holds exactly. Only one row has resets."""
    random = np.random.RandomState(0)
    r, z, k, v, key, gate, dy = random.normal(size=(7, _ROWS, _TOKENS, _HEADS, size))
    unit = key / np.linalg.norm(key, axis=-1, keepdims=True)
    exact = (r, -np.logaddexp(0, -3 * z) - 0.5, k, v, -unit, unit / (1 + np.exp(-gate)), dy)
    *inputs, dy = (x.astype(numpy_dtype(dtype)).astype(np.float32) for x in exact)
    state, d_state = random.normal(size=(2, _ROWS, _HEADS, size, size)).astype(np.float32)
    reset = np.zeros((_ROWS, _TOKENS), bool)
    reset[0, [20, 21, 64, 107]] = True
    return Wkv7Problem(inputs, state, reset, dy, d_state)


def solve(problem: Wkv7Problem) -> list[Array]:
    """Return the `RESULTS` of S' = S diag(d) + (S a) b^T + v k^T and y = S' r, with d = exp(-exp(w))."""
    # Each vector is a column, and the tokens come first.
    columns = (np.moveaxis(x, 1, 0)[..., None].astype(np.float64) for x in (*problem.inputs, problem.dy))
    r, w, k, v, a, b, dy = columns
    decay, keeps = np.exp(-np.exp(w)), ~problem.reset.T[..., None, None, None]
    states = [problem.state.astype(np.float64)]
    for t in range(len(r)):
        state = states[t] * keeps[t]
        states.append(state * decay[t].mT + state @ a[t] @ b[t].mT + v[t] @ k[t].mT)
    y = np.stack(states[1:]) @ r

    d_state = problem.d_state.astype(np.float64)
    dr, dw, dk, dv, da, db = np.zeros((6, *r.shape))
    for t in reversed(range(len(r))):
        state, d_state = states[t] * keeps[t], d_state + dy[t] @ r[t].mT
        dr[t] = states[t + 1].mT @ dy[t]
        dw[t] = -(d_state * state).sum(-2)[..., None] * decay[t] * np.exp(w[t])
        dk[t], dv[t] = d_state.mT @ v[t], d_state @ k[t]
        da[t], db[t] = state.mT @ (d_state @ b[t]), d_state.mT @ (state @ a[t])
        d_state = (d_state * decay[t].mT + d_state @ b[t] @ a[t].mT) * keeps[t]
    y, *gradients = (np.moveaxis(x[..., 0], 0, 1) for x in (y, dr, dw, dk, dv, da, db))
    return [y, states[-1], *gradients, d_state]


def reference_error(path: Wkv7Path, dtype: str, size: int) -> float:
    """Return the largest error in any of a path's results, over that result's largest value."""
    problem = make_problem(dtype, size)
    pairs = zip(path(problem), solve(problem), strict=True)
    return float(
        np.max([np.abs(found - expected).max() / np.abs(expected).max() for found, expected in pairs])
    )
