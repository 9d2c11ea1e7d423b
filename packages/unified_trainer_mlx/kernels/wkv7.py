"""RWKV-7's recurrence, and the paths that each device has for it."""

import functools
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from unified_trainer.engine.recipe import Recipe
from unified_trainer.kernels import compilers
from unified_trainer.kernels.wkv7 import Choice, Wkv7, asked_path, choose, why_no_kernel
from unified_trainer.kernels.wkv7_reference import Wkv7Problem, reference_error
from unified_trainer.models.wkv7 import MODEL_CHUNK, chunked_wkv7
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer_mlx.kernels.eager import MlxKernels
from unified_trainer_mlx.layers.scan import SCAN


def chunked(inputs: Sequence[mx.array], state: mx.array, reset: mx.array | None) -> tuple[mx.array, mx.array]:
    return chunked_wkv7(mx, SCAN, mx.arange(MODEL_CHUNK), inputs, state, reset)


@functools.cache
def kernels_of(dtype: str, size: int) -> MlxKernels:
    return MlxKernels(compilers.rwkv7_library(size, dtype), getattr(mx, dtype))


def solve(dtype: str, path: str, problem: Wkv7Problem) -> list[np.ndarray]:
    """Return what a `Wkv7Path` does."""

    def forward(r: mx.array, w: mx.array, *rest: mx.array) -> Sequence[mx.array]:
        (*others, state), reset = rest, mx.array(problem.reset)
        if path == "chunked":
            return chunked([r, w, *others], state, reset)
        kernels = kernels_of(dtype, r.shape[-1])
        r, *others = kernels.as_type(kernels.dtype, r, *others)
        y, state = kernels.apply(Wkv7(path), r, w, *others, reset, state)
        return y.astype(mx.float32), state

    inputs = [mx.array(x) for x in (*problem.inputs, problem.state)]
    outputs, gradients = mx.vjp(forward, inputs, [mx.array(problem.dy), mx.array(problem.d_state)])
    return [np.array(x) for x in (*outputs, *gradients)]


def paths_here() -> list[str]:
    """Return the paths of the default device, the fastest first."""
    return ["cpu", "chunked"] if mx.default_device() == mx.cpu else ["chunked"]


def why_unavailable(path: str, dtype: str, size: int) -> str | None:
    """Return why a path cannot run, or None. A kernel is built and checked against the reference."""
    return None if path == "chunked" else _try_kernel(dtype, size)


@functools.cache
def _try_kernel(dtype: str, size: int) -> str | None:
    if dtype not in compilers.CPU_TYPES:
        return f"it does not take {dtype}"

    def measure_error() -> float:
        return reference_error(functools.partial(solve, dtype, "cpu"), dtype, size)

    return why_no_kernel(measure_error, dtype, size)


def select_path(dtype: str, size: int, obstacle: str | None = None) -> Choice:
    """Return the fastest path that works. An `obstacle` rules the kernels out."""

    def why_not(path: str) -> str | None:
        return obstacle if obstacle and path != "chunked" else why_unavailable(path, dtype, size)

    return choose(paths_here(), why_not, asked_path(), _device_name())


def kernels_for(recipe: Recipe, size: int) -> MlxKernels | None:
    """Return the fused layers if a run is to use them, and log the choice once."""
    obstacle, dtype = None, PRECISIONS[recipe.precision]
    if recipe.jit_compile is True:
        obstacle = "`training.jit_compile` is true, and `mx.compile` cannot trace it"
    elif recipe.activation_checkpointing:
        obstacle = "`training.activation_checkpointing` is on, and MLX would keep what that computes"
    path = select_path(dtype, size, obstacle).announce(dtype, _device_name())
    return kernels_of(dtype, size) if path == "cpu" else None


def _device_name() -> str:
    return f"{mx.default_device().type.name} in MLX"
