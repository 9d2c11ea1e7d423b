"""What each token may attend to, in a form that grows only linearly with the tokens."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.engine.protocol import Batch
from unified_trainer.engine.targets import SHARED
from unified_trainer.models.forward import BatchContext
from unified_trainer_jax.layers.base import token_indices

PREFIX_LENGTHS = "prefix_lengths"
"""The field, of [rows], without which attention takes a `SHARED` segment for a document like any other."""


class Span(NamedTuple):
    """The first and the last key that each query sees. It sees none if the first lies after the last."""

    first: Array
    last: Array
    prefix: "Span | None" = None
    """The keys that it also sees of a shared prefix, which lie before those."""

    def has(self, keys: Array) -> Array:
        """Return whether each query sees each of these keys, with a new last axis for them."""
        is_seen = (self.first[..., None] <= keys) & (keys <= self.last[..., None])
        return is_seen if self.prefix is None else is_seen | self.prefix.has(keys)


@jax.tree_util.register_dataclass
@dataclass
class Mask:
    """A causal mask in which a token sees the keys of its row's prefix and its document, up to `window`."""

    indices: Any
    """Each token's index among the keys, as [tokens]."""
    starts: Array | None
    """In packed rows, the index at which each token's document starts, as [rows, tokens]."""
    window: int | None = field(metadata={"static": True})
    prefix_lengths: Array | None = None
    """If the rows may start with a shared prefix, its tokens in each, as [rows]."""

    def span(self) -> Span:
        """Return the keys that each token sees, as [rows or 1, tokens]."""
        first = jnp.zeros((1, len(self.indices)), jnp.int32) if self.starts is None else self.starts
        prefix = None
        if self.prefix_lengths is not None:
            lengths = jnp.minimum(self.prefix_lengths[:, None], first)  # The prefix itself has none.
            prefix = Span(self._in_window(jnp.zeros_like(first), lengths + self.indices - first), lengths - 1)
        return Span(self._in_window(first, self.indices), self.indices[None], prefix)

    def _in_window(self, first: Array, positions: Array) -> Array:
        return jnp.maximum(first, positions - self.window + 1) if self.window else first


def with_prefix_lengths(batch: Batch) -> Batch:
    return {**batch, PREFIX_LENGTHS: (batch["segment_ids"] == SHARED).sum(1, dtype="int32")}


def build_mask(context: BatchContext, window: int | None) -> Mask:
    indices, is_start = token_indices(context), context.document_starts(jnp)
    starts = None if is_start is None else jax.lax.cummax(jnp.where(is_start, indices, 0), 1)
    window = window if window and window < context.length else None
    return Mask(indices, starts, window, context.batch.get(PREFIX_LENGTHS))


def pad_tokens(x: Array, multiple: int, mode: str = "constant") -> Array:
    """Pad [rows, tokens, ...] to a multiple of tokens. Causal attention never looks at what is added."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)], mode)
