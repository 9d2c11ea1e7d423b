"""Runs the core's `Operator`s on a CPU.

A kernel needs its inputs computed, so it cannot be part of a function that `mx.compile` traces.
"""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from unified_trainer.kernels import compilers
from unified_trainer.kernels.build import SOURCES, load_library
from unified_trainer.kernels.operators import Arrays, Kernels, Operator, Result, pack_constants
from unified_trainer.utils.platform import thread_count
from unified_trainer.utils.signals import retry_after_signal


@functools.cache
def _parallel_for() -> Any:
    library = load_library(compilers.cpu_command("-pthread"), [SOURCES / "threads.cpp"])
    ctypes.c_int64.in_dll(library, "thread_count").value = thread_count()
    return library.parallel_for


def _address(x: mx.array | None) -> int:
    return 0 if x is None else np.frombuffer(x, np.uint8).ctypes.data  # type: ignore[call-overload]


@dataclass(frozen=True)
class MlxKernels(Kernels):
    library: ctypes.CDLL
    dtype: mx.Dtype
    xp = mx

    def launch(
        self, name: str, constants: Sequence[float], inputs: Arrays, results: Sequence[Result | None]
    ) -> Arrays:
        inputs = [None if x is None else mx.contiguous(x) for x in inputs]
        outputs = [result and mx.zeros(*result) for result in results]
        retry_after_signal(mx.eval, inputs, outputs)
        fields = pack_constants([*constants, *map(_address, inputs), *map(_address, outputs)])
        getattr(self.library, name)(fields, _parallel_for())
        return outputs

    def apply(self, operator: Operator, *inputs: mx.array | None) -> Arrays:
        """Return an operator's outputs. MLX does not say whether gradients will be taken, or which."""
        outputs, saved = operator.forward(self, inputs, True)

        @mx.custom_function
        def attached(*arrays: mx.array) -> list[mx.array]:
            return _present(outputs)

        @attached.vjp
        def gradients(primals: Any, upstream: Any, _: Any) -> list[mx.array]:
            found = operator.backward(self, saved, _in_places_of(outputs, upstream), [True] * len(inputs))
            return [
                mx.zeros_like(x) if one is None else one
                for x, one in zip(inputs, found, strict=True)
                if x is not None
            ]

        return _in_places_of(outputs, attached(*_present(inputs)))

    def cast(self, x: mx.array, dtype: mx.Dtype) -> mx.array:
        return x.astype(dtype)


def _present(arrays: Arrays) -> list[mx.array]:
    return [x for x in arrays if x is not None]


def _in_places_of(arrays: Arrays, others: Any) -> Arrays:
    """Undo `_present`, with other arrays."""
    following = iter(others)
    return [None if x is None else next(following) for x in arrays]
