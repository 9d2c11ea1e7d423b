"""A decoder's kernels for a CPU, where they apply."""

import functools
import logging
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from unified_trainer.kernels import compilers, decoder
from unified_trainer.kernels.build import Unavailable
from unified_trainer.utils.platform import FAST_MATMUL_ENV, fast_matmul_allowed
from unified_trainer_jax import device
from unified_trainer_jax.kernels.ffi import JaxKernels, load_bridge

_warn_once = functools.cache(logging.getLogger("unified_trainer.jax").warning)


def kernels_for(shape: Sequence[int], dtype: DTypeLike) -> JaxKernels | None:
    """Return the kernels for an input, or None if it is small, or if they are off or cannot be built."""
    name = jnp.dtype(dtype).name
    applies = decoder.is_worth_a_call(shape) and name in compilers.CPU_TYPES and fast_matmul_allowed()
    if not applies or device.device_info().kind != "cpu":
        return None
    if isinstance(kernels := _load(name), Unavailable):
        _warn_once(f"The model runs on XLA's own operators, which is slower, since {kernels}.")
        return None
    return kernels


def describe() -> str:
    kernels = _load("float32") if fast_matmul_allowed() else f"{FAST_MATMUL_ENV} is off"
    return "C++ kernels" if isinstance(kernels, JaxKernels) else f"XLA's own operators, since {kernels}"


@functools.cache
def _load(dtype: str) -> JaxKernels | Unavailable:
    try:
        load_bridge("cpu")
        return JaxKernels(compilers.decoder_library(dtype), "cpu", jnp.dtype(dtype), f"decoder_{dtype}")
    except Unavailable as reason:
        return reason
