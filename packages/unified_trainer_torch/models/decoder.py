"""What decoder-only transformers share: the order of their stages, masks, attention and its cache."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer_torch.language_model import LanguageModel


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


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
    """From [rows, tokens, heads, head size] to [rows, tokens, width]. No mask means the causal one."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.extend(k, v)
    grouped = k.shape[1] != q.shape[1]
    # On a CPU, the kernel's backward pass is about five times slower in half precision than in fp32.
    widen = q.device.type == "cpu" and q.dtype != torch.float32
    with torch.autocast("cpu", enabled=False) if widen else nullcontext():
        if widen:
            q, k, v = q.float(), k.float(), v.float()
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
    return mixed.transpose(1, 2).flatten(2)


class Decoder(LanguageModel):
    """A block is called as `block(x, place, mask, cache)`, where `place` is what `embed` gave."""

    @property
    def blocks(self) -> Iterable[nn.Module]:
        raise NotImplementedError

    def embed(self, input_ids: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
        """The first hidden state, and what the blocks need to know of the positions."""
        raise NotImplementedError

    def head(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def stages(
        self, batch: Mapping[str, Tensor], cache: Sequence[LayerCache] | None = None
    ) -> Iterator[Tensor]:
        input_ids, segments = batch["input_ids"], batch.get("segment_ids")
        past = cache[0].length if cache else 0
        places = torch.arange(past + input_ids.shape[1], device=input_ids.device)
        mask = None
        if past or segments is not None:
            mask = places[past:, None] >= places
        if mask is not None and segments is not None:
            mask = mask & (segments[:, None, :, None] == segments[:, None, None, :])
        x, place = self.embed(input_ids, batch.get("position_ids", places[None, past:]))
        yield x
        for index, block in enumerate(self.blocks):
            x = block(x, place, mask, cache[index] if cache else None)
            yield x
        yield self.head(x)

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache() for _ in self.blocks]
