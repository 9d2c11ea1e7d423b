"""What passes between a model and its layers in a forward pass, on the arrays of any framework.

The two layers of a block are native modules with these methods:

    prepare(context, cache) -> inputs      its mask, say, computed once outside the block
    new_cache() -> cache                   what it keeps of earlier tokens, which a call advances in place
    mixer(x, carry, inputs, cache) -> (y, carry)
    ffn(x, inputs, cache) -> (y, auxiliary loss or None)
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Array = Any


class PerLayer(NamedTuple):
    """A value for each of a block's two layers."""

    mixer: Any = None
    ffn: Any = None


class BlockOutput(NamedTuple):
    hidden: Array
    carry: Array | None = None
    """What one mixer hands to those of later blocks, with gradients."""
    aux_loss: Array | None = None
    """A scalar whose gradient is added to that of the loss. The loss that is logged stays without it."""


@dataclass
class ModelCache:
    """What a model keeps of the tokens that it has seen."""

    blocks: list[PerLayer]
    length: Any = 0
    last_segment: Array | None = None


class BatchContext:
    """Where the tokens of a call lie: in their rows, in their documents, and after the cached ones."""

    def __init__(self, batch: Mapping[str, Array], cache: ModelCache | None) -> None:
        self.input_ids = batch["input_ids"]
        self.length = self.input_ids.shape[1]
        self.past = cache.length if cache else 0
        self.position_ids = batch.get("position_ids")
        self.segment_ids = batch.get("segment_ids")
        self.previous_segment = cache.last_segment if cache else None
        self._computed: dict[Hashable, Any] = {}
        if cache:
            cache.length = self.past + self.length
            if self.segment_ids is not None:
                cache.last_segment = self.segment_ids[:, -1:]

    def once(self, compute: Callable[..., Any], *options: Hashable) -> Any:
        """Return `compute(self, *options)`. All layers that ask with the same options share one result."""
        key = (compute, *options)
        if key not in self._computed:
            self._computed[key] = compute(self, *options)
        return self._computed[key]

    def document_starts(self, xp: Any) -> Array | None:
        """Return [rows, tokens], true where a token's document is not that of the token before it."""
        if self.segment_ids is None:
            return None
        first = self.segment_ids[:, :1] if self.previous_segment is None else self.previous_segment
        return self.segment_ids != xp.concatenate([first, self.segment_ids[:, :-1]], 1)
