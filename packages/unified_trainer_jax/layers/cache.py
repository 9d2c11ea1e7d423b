"""What a layer keeps of the tokens that a decoder's rows have seen, within a compiled program."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models.wkv7 import RecurrentState

Specs = Mapping[str, jax.ShapeDtypeStruct]
"""The arrays of one empty row's cache. The axis after the row's is 0 where it grows with the tokens."""


class Placement(NamedTuple):
    """Where the tokens of a call, [rows, tokens], belong among a decoder's rows. It starts as NumPy."""

    first_row: Any
    starts: Any
    """The number of tokens that each row has seen."""
    counts: Any
    """The number of each row's tokens that are real. Padding follows them, and leaves no trace."""

    def is_real(self, tokens: int) -> Array:
        return jnp.arange(tokens) < self.counts[:, None]

    def positions(self, tokens: int) -> Array:
        """Return each token's index in its row. Padding repeats the last, so it stays within the context."""
        return self.starts[:, None] + jnp.minimum(
            jnp.arange(tokens), jnp.maximum(self.counts[:, None] - 1, 0)
        )


def state_spec(*shape: int) -> jax.ShapeDtypeStruct:
    """Return the spec of a recurrent state."""
    return jax.ShapeDtypeStruct((1, *shape), jnp.float32)


def tokens_spec(*shape: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """Return the spec of an array with an entry for each token.

    Half precision is held as integers: to write one entry of such floats, a CPU would widen them all.
    """
    return jax.ShapeDtypeStruct((1, 0, *shape), jnp.uint16 if jnp.dtype(dtype).itemsize == 2 else dtype)


@dataclass
class Cache:
    """A layer's arrays for all of a decoder's rows. Each method reads or replaces the rows of one call."""

    arrays: dict[str, Array]
    placement: Placement

    def state(self, name: str) -> Array:
        """Return a recurrent state, which is zero in a row that has seen nothing."""
        first_row, starts, _ = self.placement
        rows = jax.lax.dynamic_slice_in_dim(self.arrays[name], first_row, len(starts))
        return jnp.where(starts.reshape(-1, *[1] * (rows.ndim - 1)) > 0, rows, 0)

    def set_state(self, name: str, rows: Array) -> None:
        first_row = self.placement.first_row
        self.arrays[name] = jax.lax.dynamic_update_slice_in_dim(self.arrays[name], rows, first_row, 0)

    def shift(self, name: str, x: Array) -> Array:
        """Return the few inputs that came before [rows, tokens, channels], and keep as many of the last."""
        before = self.state(name)
        kept = self.placement.counts[:, None, None] + jnp.arange(before.shape[1])[:, None]
        self.set_state(name, jnp.take_along_axis(jnp.concatenate([before, x], 1), kept, 1, mode="clip"))
        return before

    def unless_padding(self, x: Array, otherwise: float = 0) -> Array:
        """Return [rows, tokens, ...] with another value for the padding."""
        is_real = self.placement.is_real(x.shape[1])
        return jnp.where(is_real.reshape(*is_real.shape, *[1] * (x.ndim - 2)), x, otherwise)

    def append(self, name: str, entries: Array) -> None:
        """Write an entry for each real token of [rows, tokens, ...]."""
        held, (rows, tokens) = self.arrays[name], entries.shape[:2]
        row = self.placement.first_row + jnp.arange(rows)[:, None]
        index = self.unless_padding(self.placement.positions(tokens), held.shape[1])
        self.arrays[name] = held.at[row, index].set(entries.view(held.dtype), mode="drop")

    def entries(self, name: str, start: Array, size: int, dtype: DTypeLike) -> Array:
        """Return so many entries of each row from `start` on, with zeros for what an earlier use has left."""
        held, (first_row, starts, counts) = self.arrays[name], self.placement
        corner: list[Array | int] = [first_row, start, *[0] * (held.ndim - 2)]
        sizes = len(starts), size, *held.shape[2:]
        is_own = start + jnp.arange(size) < (starts + counts)[:, None]
        is_own = is_own.reshape(*is_own.shape, *[1] * (held.ndim - 2))
        return jnp.where(is_own, jax.lax.dynamic_slice(held, corner, sizes), 0).view(dtype)


class ChunkCache(RecurrentState):
    """A recurrent layer's state in a chunk of long rows, with the methods of `Cache` that it calls."""

    def state(self, name: str) -> Array:
        return getattr(self, name)

    def set_state(self, name: str, rows: Array) -> None:
        setattr(self, name, rows)

    def shift(self, name: str, x: Array) -> Array | None:
        before, self.last_input = self.last_input, x[:, -1:]
        return before

    def unless_padding(self, x: Array, otherwise: float = 0) -> Array:
        """Return `x`, since only a row's last chunk has padding, and nothing reads the state after that."""
        return x
