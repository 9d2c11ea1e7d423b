"""What each token may attend to, in a form that grows only linearly with the tokens."""

from typing import NamedTuple

import mlx.core as mx

from unified_trainer.engine.protocol import Batch
from unified_trainer.engine.targets import SHARED, coarse_width
from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext

_PREFIX_KEYS = "prefix keys"
_FEWEST_PREFIX_KEYS = 128


class Mask(NamedTuple):
    """A causal mask in which a token sees up to `window` keys, of its document and its row's prefix."""

    indices: mx.array
    """The index of each key."""
    segment_ids: mx.array | None
    window: int | None
    position_ids: mx.array | None = None
    """What the window counts, if a row has a prefix. The indices would count other documents' tokens too."""
    prefix_keys: int = 0
    """Every row's prefix then lies among so many first keys."""

    @property
    def is_plain(self) -> bool:
        return self.segment_ids is None and self.window is None

    def block(self, queries: slice, keys: slice | mx.array) -> mx.array:
        """Return which of some keys each of some queries sees."""
        at_query, at_key = self.indices[queries, None], self.indices[keys]
        is_seen = at_key <= at_query
        if self.window and self.position_ids is not None:
            at_query, at_key = _pairs(self.position_ids, queries, keys)
        if self.window:
            is_seen = is_seen & (at_key > at_query - self.window)
        if self.segment_ids is None:
            return is_seen
        of_query, of_key = _pairs(self.segment_ids, queries, keys)
        return is_seen & (mx.equal(of_query, of_key) | mx.equal(of_key, SHARED))


def _pairs(values: mx.array, queries: slice, keys: slice | mx.array) -> tuple[mx.array, mx.array]:
    """Return values of [rows, tokens] as [rows, 1, queries, 1] and as [rows, 1, 1, keys]."""
    return values[:, None, queries, None], values[:, keys][:, None, None]


def prefix_fields(batch: Batch, model: specs.Architecture) -> dict[str, int]:
    """Return what windows must know of a host batch's prefixes. Each value is compiled anew, so few occur."""
    has_window = any(isinstance(one.mixer, specs.Attention) and one.mixer.window for one in model.blocks)
    if not has_window or "segment_ids" not in batch:
        return {}
    longest = int((batch["segment_ids"] == SHARED).sum(1).max())
    return {_PREFIX_KEYS: coarse_width(max(longest, _FEWEST_PREFIX_KEYS))} if longest else {}


def build_mask(context: BatchContext, window: int | None) -> Mask:
    length = context.length
    mask = Mask(mx.arange(length), context.segment_ids, window if window and window < length else None)
    if mask.window and _PREFIX_KEYS in context.batch:
        return mask._replace(position_ids=context.position_ids, prefix_keys=context.batch[_PREFIX_KEYS])
    return mask
