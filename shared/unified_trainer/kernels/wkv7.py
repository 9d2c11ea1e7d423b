"""RWKV-7's recurrence as an operator, and the choice of its path. A rule decides, never a timing."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from unified_trainer.kernels.compilers import HEAD_SIZES
from unified_trainer.kernels.operators import Arrays, Kernels, Result, like
from unified_trainer.kernels.trial import FAILED, why_not_trusted
from unified_trainer.kernels.wkv7_reference import Wkv7Path
from unified_trainer.models.wkv7 import CHUNK
from unified_trainer.utils.errors import InputError, suggest

PATH_ENV = "UNIFIED_TRAINER_WKV7"
PATHS = {
    "triton": "the Triton kernel",
    "cuda": "the CUDA kernel",
    "cpu": "the C++ kernel",
    "chunked": "the chunked form",
    "reference": "the token-by-token reference",
}
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 3e-2}
"""The limits for the largest error in a tensor, over its largest value."""

log_once = functools.cache(logging.getLogger(__name__).log)


def saved_states(rows: int, tokens: int, heads: int, size: int, chunk: int = CHUNK) -> tuple[int, ...]:
    """Return the shape of what a kernel's forward pass saves, in fp32."""
    return rows, heads, (tokens + chunk - 1) // chunk, size + chunk, size


@dataclass(frozen=True)
class Wkv7:
    """Takes r, w, k, v, a, b, the resets and the state, and gives y and the last state."""

    path: str

    def forward(self, kernels: Kernels, inputs: Any, saves: bool) -> tuple[Arrays, Arrays]:
        r, state = inputs[0], inputs[-1]
        results = (
            like(r),
            like(state),
            Result(saved_states(*r.shape), state.dtype) if saves else None,
        )
        *outputs, saved = kernels.launch("wkv7_forward", r.shape[:3], inputs, results)
        return outputs, [*inputs[:-1], saved]

    def backward(self, kernels: Kernels, saved: Any, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        results = *map(like, saved[:6]), like(upstream[1]), like(saved[1]) if self.path == "cuda" else None
        *gradients, d_state, _ = kernels.launch(
            "wkv7_backward", saved[0].shape[:3], [*saved, *upstream], results
        )
        return [*gradients, None, d_state]


class Choice(NamedTuple):
    path: str
    passed_over: dict[str, str]
    """The faster paths, each with the reason."""

    def __str__(self) -> str:
        reasons = "".join(f"; not {PATHS[path]}, since {why}" for path, why in self.passed_over.items())
        return PATHS[self.path] + reasons

    def announce(self, dtype: str, device: object) -> str:
        """Log the choice once, and return the path."""
        level = logging.WARNING if self.passed_over and not asked_path() else logging.INFO
        log_once(level, f"WKV7 in {dtype} on {device} runs {self}.")
        return self.path


def asked_path() -> str | None:
    return os.environ.get(PATH_ENV) or None


def choose(
    paths: Sequence[str], why_unavailable: Callable[[str], str | None], only: str | None, device: object
) -> Choice:
    """Return the first path that can run. If the user asks for `only` one, no other takes its place."""
    passed_over = {}
    if only and only not in paths:
        raise InputError(f"{PATH_ENV} is {only!r}, which is no path on {device}. {suggest(only, paths)}")
    for path in paths:
        if only not in (None, path):
            passed_over[path] = f"{PATH_ENV} is {only}"
        elif reason := why_unavailable(path):
            if only:
                raise InputError(f"{PATH_ENV} asks for {PATHS[path]}, but {reason}. Or unset it.")
            passed_over[path] = reason
        else:
            break
    return Choice(path, passed_over)


def paths_to_check(
    paths: Sequence[str], why_unavailable: Callable[[str], str | None], solve: Callable[..., list[Any]]
) -> dict[str, Wkv7Path | str]:
    """Return each path for `doctor --check`, also one that failed its trial, or else why it cannot run."""
    reasons = {path: why_unavailable(path) for path in paths}
    return {
        path: reason if reason and FAILED not in reason else functools.partial(solve, path)
        for path, reason in reasons.items()
    }


def why_no_kernel(measure_error: Callable[[], float], dtype: str, size: int) -> str | None:
    """Return why a kernel cannot be used, or None. `measure_error` builds it, and tries it."""
    if size not in HEAD_SIZES:
        return f"it takes head sizes of {', '.join(map(str, HEAD_SIZES))}, and not {size}"
    if dtype not in TOLERANCES:
        return f"it does not take {dtype}"

    def find_fault() -> str | None:
        error = measure_error()
        return None if error <= TOLERANCES[dtype] else f"it is off the reference by {error:.1e}"

    return why_not_trusted("it", find_fault)
