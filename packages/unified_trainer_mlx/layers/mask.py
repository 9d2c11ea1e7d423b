"""What each token may attend to, in a form that grows only linearly with the tokens."""

from typing import NamedTuple

import mlx.core as mx

from unified_trainer.engine.targets import SHARED
from unified_trainer.models.forward import BatchContext


class Mask(NamedTuple):
    """A causal mask in which a token sees up to `window` keys, of its document and its row's prefix."""

    indices: mx.array
    """The index of each key."""
    segment_ids: mx.array | None
    window: int | None

    @property
    def is_plain(self) -> bool:
        return self.segment_ids is None and self.window is None

    def block(self, queries: slice, keys: slice) -> mx.array:
        """Return which of some keys each of some queries sees."""
        at_query, at_key = self.indices[queries, None], self.indices[keys]
        is_seen = at_key <= at_query
        if self.window:
            is_seen &= at_key > at_query - self.window
        if self.segment_ids is None:
            return is_seen
        of_query, of_key = self.segment_ids[:, None, queries, None], self.segment_ids[:, None, None, keys]
        return is_seen & (mx.equal(of_query, of_key) | mx.equal(of_key, SHARED))


def build_mask(context: BatchContext, window: int | None) -> Mask:
    length = context.length
    return Mask(mx.arange(length), context.segment_ids, window if window and window < length else None)
