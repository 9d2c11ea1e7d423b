"""Runs the core's `Operator`s as custom calls of XLA, through `xla_bridge.cpp`."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.custom_derivatives import SymbolicZero

from unified_trainer.kernels.build import SOURCES, load_library
from unified_trainer.kernels.compilers import cpu_command
from unified_trainer.kernels.operators import Arrays, Kernels, Operator, Result, pack_constants

TARGET = "unified_trainer_kernel"
_NULL_POINTER, _NEXT_ARGUMENT, _NEXT_RESULT = range(3)
"""The `Slot`s of the bridge."""

Platform = Literal["cpu", "cuda"]


@functools.cache
def load_bridge(platform: Platform) -> ctypes.CDLL:
    flags = (
        "-O1",
        "-w",
        f"-I{jax.ffi.include_dir()}",
        f"-DJAXLIB={version('jaxlib')}",
    )  # Built for each release
    bridge = load_library(cpu_command(*flags), [SOURCES / "xla_bridge.cpp"])
    handler = jax.ffi.pycapsule(getattr(bridge, f"{platform}_handler"))
    jax.ffi.register_ffi_target(TARGET, handler, "CUDA" if platform == "cuda" else platform)
    return bridge


@dataclass(frozen=True, eq=False)
class JaxKernels(Kernels):
    library: Any
    platform: Platform
    dtype: Any
    title: str
    """Tells the library from the others in a compiled program."""
    xp = jnp

    def launch(
        self, name: str, constants: Sequence[float], inputs: Arrays, results: Sequence[Result | None]
    ) -> Arrays:
        kernel, describe_error = f"{self.title}.{name}", getattr(self.library, "describe_error", None)
        load_bridge(self.platform).add_kernel(kernel.encode(), getattr(self.library, name), describe_error)
        slots = [_NULL_POINTER if x is None else _NEXT_ARGUMENT for x in inputs]
        slots += [_NULL_POINTER if x is None else _NEXT_RESULT for x in results]
        specs = [jax.ShapeDtypeStruct(*result) for result in results if result]
        outputs = jax.ffi.ffi_call(TARGET, specs, vmap_method="sequential")(
            *(x for x in inputs if x is not None),
            kernel=kernel,
            constants=np.frombuffer(pack_constants(constants), np.int64),
            slots=np.array(slots, np.int64),
        )
        written = iter(outputs)
        return [result and next(written) for result in results]

    def apply(self, operator: Operator, *inputs: Array | None) -> Arrays:
        return _apply(self, operator, list(inputs))

    def cast(self, x: Any, dtype: Any) -> Array:
        return jnp.asarray(x[...] if isinstance(x, nnx.Variable) else x, dtype)


@jax.tree_util.register_static
class _Wanted(tuple[bool, ...]):
    """Which inputs need a gradient. It passes to the backward pass as a constant."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(kernels: Kernels, operator: Operator, inputs: Arrays) -> Arrays:
    return list(operator.forward(kernels, inputs, False)[0])


def _forward(
    kernels: Kernels, operator: Operator, inputs: list[Any]
) -> tuple[Arrays, tuple[Arrays, _Wanted]]:
    outputs, saved = operator.forward(kernels, [x and x.value for x in inputs], True)
    return list(outputs), (saved, _Wanted(bool(x and x.perturbed) for x in inputs))


def _backward(
    kernels: Kernels, operator: Operator, kept: tuple[Arrays, _Wanted], upstream: Arrays
) -> tuple[Arrays]:
    saved, wanted = kept
    upstream = [jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in upstream]
    return (list(operator.backward(kernels, saved, upstream, wanted)),)


_apply.defvjp(_forward, _backward, symbolic_zeros=True)
