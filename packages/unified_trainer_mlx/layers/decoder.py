"""What decoder-only transformers share: the order of their stages, masks, attention and its cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from unified_trainer.engine.targets import SHARED
from unified_trainer_mlx.layers.base import LanguageModel

Mask = mx.array | str
"""An array of what each token may see, or "causal"."""

Positions = mx.array | int
"""Each token's position, or that of the first if they are consecutive."""


@dataclass
class LayerCache:
    """The keys and values of the tokens so far, as [rows, heads, tokens, head size]."""

    keys: mx.array | None = None
    values: mx.array | None = None

    @property
    def length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def extend(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if self.keys is not None and self.values is not None:
            keys, values = mx.concatenate([self.keys, keys], 2), mx.concatenate([self.values, values], 2)
        self.keys, self.values = keys, values
        return keys, values


def split_heads(x: mx.array, head_size: int) -> mx.array:
    return mx.unflatten(x, -1, (-1, head_size)).swapaxes(1, 2)


def attend(q: mx.array, k: mx.array, v: mx.array, mask: Mask, cache: LayerCache | None) -> mx.array:
    """From [rows, heads, tokens, head size] to [rows, tokens, width]."""
    if cache is not None:
        k, v = cache.extend(k, v)
    length, past, parts = q.shape[2], k.shape[2] - q.shape[2], []
    # On a CPU, MLX computes every score. Queries in blocks leave out most of those that lie ahead.
    size = max(64, -(-length // 4)) if mx.default_device() == mx.cpu else length
    for start in range(0, length, size):
        own, seen = slice(start, start + size), slice(past + start + size)
        allowed = mask if isinstance(mask, str) else mask[..., own, seen]
        inputs = q[:, :, own], k[:, :, seen], v[:, :, seen]
        parts.append(mx.fast.scaled_dot_product_attention(*inputs, scale=q.shape[-1] ** -0.5, mask=allowed))
    return mx.concatenate(parts, 2).swapaxes(1, 2).flatten(2)


class Decoder(LanguageModel):
    """A block is called as `block(x, positions, mask, cache)`."""

    sliding_window: int | None = None

    @property
    def blocks(self) -> Sequence[Any]:
        raise NotImplementedError

    def embed(self, input_ids: mx.array, positions: Positions) -> mx.array:
        raise NotImplementedError

    def states(
        self, batch: Mapping[str, mx.array], cache: Sequence[LayerCache] | None = None
    ) -> Iterator[mx.array]:
        input_ids, segments = batch["input_ids"], batch.get("segment_ids")
        past = cache[0].length if cache else 0
        positions, seen = batch.get("position_ids", past), past + input_ids.shape[1]
        mask: Any = "causal"
        if (window := min(self.sliding_window or seen, seen)) < seen or segments is not None:
            behind = mx.arange(past, seen)[:, None] - mx.arange(seen)
            mask = (behind >= 0) & (behind < window)
        if segments is not None:
            own, other = segments[:, None, :, None], segments[:, None, None, :]
            mask = mask & (mx.equal(own, other) | mx.equal(other, SHARED))
        x = self.embed(input_ids, positions)
        yield x
        for index, block in enumerate(self.blocks):
            x = self.run_block(block, (x,), positions, mask, cache[index] if cache else None)
            yield x

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache() for _ in self.blocks]
