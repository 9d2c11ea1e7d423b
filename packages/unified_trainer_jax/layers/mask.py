"""What each token may attend to, in a form that grows only linearly with the tokens."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from unified_trainer.models.forward import BatchContext
from unified_trainer_jax.layers.base import token_indices


@jax.tree_util.register_dataclass
@dataclass
class Mask:
    """A causal mask in which a token sees the keys of its own document, up to `window` of them."""

    indices: Any
    """Each token's index among the keys, as [tokens]."""
    starts: Array | None
    """In packed rows, the index at which each token's document starts, as [rows, tokens]."""
    window: int | None = field(metadata={"static": True})

    def first_keys(self) -> Array:
        """Return the index of the first key that each token sees, as [rows or 1, tokens]."""
        first = jnp.zeros((1, len(self.indices)), jnp.int32) if self.starts is None else self.starts
        return jnp.maximum(first, self.indices - self.window + 1) if self.window else first


def build_mask(context: BatchContext, window: int | None) -> Mask:
    indices, is_start = token_indices(context), context.document_starts(jnp)
    starts = None if is_start is None else jax.lax.cummax(jnp.where(is_start, indices, 0), 1)
    return Mask(indices, starts, window if window and window < context.length else None)


def visible(first: Array, last: Array, keys: Array) -> Array:
    """Return whether each key lies between each token's first and last, as [rows or 1, tokens, keys]."""
    return (first[..., None] <= keys) & (keys <= last[..., None])


def pad_tokens(x: Array, multiple: int, mode: str = "constant") -> Array:
    """Pad [rows, tokens, ...] to a multiple of tokens. Causal attention never looks at what is added."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)], mode)
