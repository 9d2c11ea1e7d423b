"""The interface of a decoder, which holds the caches of a batch of sequences on an engine's device.

The core decides which sequence has which row, and what is computed from the logits. Rows differ in length,
and a decoder knows no more of a row than what each call tells it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

_SMALLEST_CAPACITY = 64


class ArrayOps(NamedTuple):
    """A framework's array module, and the operations on the last axis in which frameworks differ."""

    xp: Any
    largest: Callable[[Any, int], Any]
    """Returns the k largest values, in falling order."""
    take: Callable[[Any, Any], Any]
    """Returns the values at some indices, as NumPy's `take_along_axis` does."""
    total: Callable[[Any], Any] = lambda x: x.sum(-1)
    """Returns the sum, without losing the many small terms of a vocabulary."""


Readout = Callable[..., Any]
"""A function of `ArrayOps`, fp32 logits [rows, tokens, ids] and further arrays, which gives one array.

It runs on the device, so that only its result crosses to the host. Every array has the rows as its first
axis, and no row affects another. A readout is pure and hashable, so a backend may compile it.
"""


class Decoder(Protocol):
    """Preallocated caches for a fixed number of rows. It serves until the engine's weights change.

    It computes in the engine's precision, without dropout, and changes nothing that training reads.
    """

    def reserve(self, length: int) -> None:
        """Make room for so many tokens in each row. What the rows hold stays."""

    def save(self, row: int, length: int) -> Any:
        """Return a copy of the state of a row, which has seen `length` tokens."""

    def load(self, row: int, state: Any) -> None:
        """Give a row a saved state, which can be loaded again. With None, the row has seen nothing."""

    def prefill(self, row: int, start: int, tokens: NDArray[Any]) -> None:
        """Advance one row, which has seen `start` tokens, by more. No logits are computed."""

    def step(
        self, starts: NDArray[Any], tokens: NDArray[Any], readout: Readout, *arrays: NDArray[Any]
    ) -> NDArray[Any]:
        """Advance the first rows, which have seen `starts` tokens, and return the readout of their logits.

        `tokens` is [rows, a power of two]. The other rows are idle, and their state may be lost.
        """


NewDecoder = Callable[[int], Decoder]
"""Makes a decoder with so many rows."""


def ceil_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def cache_capacity(length: int) -> int:
    """Return the tokens to allocate for rows of a length. There are few such sizes, so few programs."""
    return max(_SMALLEST_CAPACITY, ceil_power_of_two(length))
