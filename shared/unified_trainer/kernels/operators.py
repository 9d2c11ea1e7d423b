"""How a kernel with a gradient is written once, and run by any framework.

A kernel is a C function of one struct, whose fields are `int64_t`, `double` and pointers. Its results come
last. An `Operator` launches kernels for its two passes. Each backend's `Kernels` allocates the results, makes
the call, and tells its framework about the gradient.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

Array = Any
Arrays = Sequence[Any]
"""None among them is a null pointer: an input that is not given, or a result that is not wanted."""


class Result(NamedTuple):
    """An array that a kernel writes in full."""

    shape: Sequence[int]
    dtype: Any


def like(x: Array | None) -> Result | None:
    return None if x is None else Result(x.shape, x.dtype)


def pack_constants(constants: Sequence[float]) -> bytes:
    return struct.pack("".join("d" if isinstance(x, float) else "q" for x in constants), *constants)


class Operator(Protocol):
    def forward(self, kernels: "Kernels", inputs: Arrays, saves: bool) -> tuple[Arrays, Arrays]:
        """Return the outputs, and what the backward pass needs. Unless it `saves`, none will follow."""

    def backward(self, kernels: "Kernels", saved: Arrays, upstream: Arrays, wanted: Sequence[bool]) -> Arrays:
        """Return a gradient for each input. One that is not `wanted` may be None."""


class Kernels(ABC):
    """A library of kernels, as one framework calls it."""

    xp: Any
    """The framework's array module."""
    dtype: Any
    """The type that the library was built for, which its sources call `scalar`."""

    @abstractmethod
    def launch(
        self, name: str, constants: Sequence[float], inputs: Arrays, results: Sequence[Result | None]
    ) -> Arrays:
        """Call a kernel, and return its results. The arguments are its struct's fields, in order."""

    @abstractmethod
    def apply(self, operator: Operator, *inputs: Array | None) -> Arrays:
        """Return an operator's outputs, which the framework can differentiate once."""

    @abstractmethod
    def cast(self, x: Array, dtype: Any) -> Array:
        """Return an array, or the value of a module's parameter, in a type."""

    def as_type(self, dtype: Any, *arrays: Array | None) -> list[Any]:
        return [None if x is None else self.cast(x, dtype) for x in arrays]
