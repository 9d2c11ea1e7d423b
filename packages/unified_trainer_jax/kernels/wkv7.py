"""RWKV-7's recurrence, and the paths that each device has for it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.kernels import compilers
from unified_trainer.kernels.build import load_library
from unified_trainer.kernels.wkv7 import Choice, Wkv7, asked_path, choose, why_no_kernel
from unified_trainer.kernels.wkv7_reference import Wkv7Problem, reference_error
from unified_trainer.models.wkv7 import MODEL_CHUNK, chunked_wkv7
from unified_trainer_jax import device
from unified_trainer_jax.kernels.ffi import JaxKernels


@functools.cache
def kernels_of(path: str, dtype: str, size: int) -> JaxKernels:
    """Return the library of the path `cpu`, which has the fused layers too, or that of `cuda`."""
    title = f"rwkv7_{dtype}_{size}"
    if path == "cpu":
        return JaxKernels(compilers.rwkv7_library(size, dtype), "cpu", jnp.dtype(dtype), title)
    command = compilers.cuda_command(size, dtype, round(10 * device.compute_capability()))
    return JaxKernels(
        load_library(command, [compilers.CUDA_SOURCE]), "cuda", jnp.dtype(dtype), f"cuda_{title}"
    )


def run_path(
    path: str, dtype: DTypeLike, inputs: Sequence[Array], state: Array, reset: Array | None
) -> tuple[Array, Array]:
    """Return y and the last state, from fp32 to fp32. A kernel holds all but w and the state in `dtype`."""
    if path == "chunked":
        with jax.default_matmul_precision("highest"):
            return chunked_wkv7(jnp, jax.lax.scan, jnp.arange(MODEL_CHUNK), inputs, state, reset)
    (r, w, *rest), kernels = inputs, kernels_of(path, jnp.dtype(dtype).name, state.shape[-1])
    y, state = kernels.apply(Wkv7(path), r.astype(dtype), w, *kernels.as_type(dtype, *rest), reset, state)
    return y.astype(jnp.float32), state


def solve(dtype: str, path: str, problem: Wkv7Problem) -> list[np.ndarray]:
    """Return what a `Wkv7Path` does."""

    @jax.jit
    def results(problem: Wkv7Problem) -> list[Array]:
        forward = functools.partial(run_path, path, dtype, reset=problem.reset)
        outputs, backward = jax.vjp(forward, problem.inputs, problem.state)
        gradients, d_state = backward((problem.dy, problem.d_state))
        return [*outputs, *gradients, d_state]

    return [np.array(x) for x in results(problem)]


def paths_on(kind: str) -> list[str]:
    """Return the paths of a kind of device, the fastest first."""
    return [kind, "chunked"] if kind in ("cpu", "cuda") else ["chunked"]


def why_unavailable(path: str, dtype: str, size: int) -> str | None:
    """Return why a path cannot run, or None. A kernel is built and checked against the reference."""
    if path == "chunked":
        return None
    if path == "cpu" and dtype not in compilers.CPU_TYPES:
        return f"it does not take {dtype}"
    return why_no_kernel(
        lambda: reference_error(functools.partial(solve, dtype, path), dtype, size), dtype, size
    )


def select_path(dtype: DTypeLike, size: int) -> Choice:
    """Return the fastest path that works on the default device."""
    return _choose(device.device_info().kind, jnp.dtype(dtype).name, size, asked_path())


def select_path_name(dtype: DTypeLike, size: int) -> str:
    """Return the name of the path that `select_path` gives, and log the choice once."""
    return select_path(dtype, size).announce(jnp.dtype(dtype).name, device.device_info().kind)


@functools.cache
def _choose(kind: str, dtype: str, size: int, only: str | None) -> Choice:
    return choose(paths_on(kind), lambda path: why_unavailable(path, dtype, size), only, f"{kind} in JAX")
