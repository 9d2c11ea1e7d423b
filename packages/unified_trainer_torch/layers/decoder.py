"""What decoder-only transformers share: the order of their stages, masks, attention and its cache."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.engine.targets import SHARED, document_lengths
from unified_trainer_torch.frozen import remakeable
from unified_trainer_torch.language_model import LanguageModel
from unified_trainer_torch.layers import fused
from unified_trainer_torch.layers.elementwise import Rotation, rotate


class Documents(NamedTuple):
    """Of all rows, one after another. Each is causal by itself."""

    lengths: list[int]
    follows: list[int | None]
    """For each, which other it sees too: the start that its row shares."""


Mask = Tensor | Documents | None
"""What each token may see. None stands for causal rows."""

_LONG_DOCUMENT = 48
"""From this mean length on, a CPU is faster with one document at a time than with a mask."""


@dataclass
class LayerCache:
    """The keys and values of the tokens so far, as [rows, heads, tokens, head size]."""

    keys: Tensor | None = None
    values: Tensor | None = None

    @property
    def length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        self.keys, self.values = keys, values
        return keys, values


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, cache: LayerCache | None, rotation: Rotation | None = None
) -> Tensor:
    """From [rows, tokens, heads, head size] to [rows, tokens, width]. `rotation` turns queries and keys."""
    if mask is None and cache is None and (kernels := fused.attention_kernels_for(k)):
        return fused.Attention.apply(kernels, q, k, v, *rotation or (None, None)).flatten(2)
    if rotation is not None:
        q, k = rotate(q, rotation), rotate(k, rotation)
    if isinstance(mask, Documents):
        parts = list(_by_document(q, k, v, mask))
        return remakeable(_joined(*parts).view(*q.shape[:2], -1), _joined, *parts)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.extend(k, v)
    if q.is_cuda and k.shape[1] != q.shape[1] and (mask is not None or q.dtype == torch.float32):
        # There, the one kernel that does not keep every score takes no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    grouped = k.shape[1] != q.shape[1]
    # On a CPU, the kernel's backward pass is about five times slower in half precision than in fp32.
    widen = q.device.type == "cpu" and q.dtype != torch.float32
    with torch.autocast("cpu", enabled=False) if widen else nullcontext():
        if widen:
            q, k, v = q.float(), k.float(), v.float()
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
    return mixed.transpose(1, 2).flatten(2)


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts, 1)


def _by_document(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Iterator[Tensor]:
    queries, keys, values = (x.flatten(0, 1)[None].split(documents.lengths, 1) for x in (q, k, v))
    for own, start in enumerate(documents.follows):
        if start is None:
            yield attend(queries[own], keys[own], values[own], None, None)
            continue
        k, v = (torch.cat([x[start], x[own]], 1) for x in (keys, values))
        mask = torch.ones(documents.lengths[own], k.shape[1], dtype=torch.bool).tril(documents.lengths[start])
        yield attend(queries[own], k, v, mask, None)


def _documents(segments: Tensor) -> Documents:
    documents = Documents([], [])
    for row in segments.numpy():
        first, lengths = len(documents.lengths), document_lengths(row[None])
        documents.lengths.extend(lengths)
        documents.follows.extend([None, *[first if row[0] == SHARED else None] * (len(lengths) - 1)])
    return documents


class Decoder(LanguageModel):
    """A block is called as `block(x, place, mask, cache)`, where `place` is what `embed` gave."""

    sliding_window: int | None = None

    @property
    def blocks(self) -> Iterable[nn.Module]:
        raise NotImplementedError

    def embed(self, input_ids: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
        """The first hidden state, and what the blocks need to know of the positions."""
        raise NotImplementedError

    def states(
        self, batch: Mapping[str, Tensor], cache: Sequence[LayerCache] | None = None
    ) -> Iterator[Tensor]:
        input_ids, segments = batch["input_ids"], batch.get("segment_ids")
        past = cache[0].length if cache else 0
        places = torch.arange(past + input_ids.shape[1], device=input_ids.device)
        mask = self._mask(places, past, segments)
        x, place = self.embed(input_ids, batch.get("position_ids", places[None, past:]))
        yield x
        for index, block in enumerate(self.blocks):
            x = self.run_block(block, x, place, mask, cache[index] if cache else None)
            yield x

    def _mask(self, places: Tensor, past: int, segments: Tensor | None) -> Mask:
        window = min(self.sliding_window or len(places), len(places))
        if segments is None and not past and window == len(places):
            return None
        if segments is not None and segments.is_cpu and not self.is_compiled:
            lengths = (documents := _documents(segments)).lengths
            if segments.numel() >= _LONG_DOCUMENT * len(lengths) and max(lengths) <= window:
                return documents
        behind = places[past:, None] - places
        mask = (behind >= 0) & (behind < window)
        if segments is None:
            return mask
        own, other = segments[:, None, :, None], segments[:, None, None, :]
        return mask & ((own == other) | (other == SHARED))

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache() for _ in self.blocks]
