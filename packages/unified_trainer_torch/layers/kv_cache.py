"""Attention over preallocated keys and values, for rows that have each seen their own number of tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext
from unified_trainer_torch.device import compute_dtype
from unified_trainer_torch.kernels import generation
from unified_trainer_torch.kernels.native import Library
from unified_trainer_torch.layers import dispatch
from unified_trainer_torch.layers.elementwise import Rotation, rotate
from unified_trainer_torch.layers.mask import Mask

PLACEMENT = "placement"
"""The field of a batch that holds its `Placement`."""
_FEW_TOKENS = 16
"""The most new tokens of a row for the decoder's own paths. With more, those of training are faster."""
_FEW_KEYS = 192
"""The most keys for which the decoder's kernel takes any number of tokens, since it needs no set-up."""
_KEYS_MULTIPLE = 64
"""An accelerator attends to a multiple of so many keys, since MPS keeps a graph for each shape."""


class Placement(NamedTuple):
    """Where in the caches a call's tokens belong. It is on the host, so nothing waits for the device."""

    rows: slice
    starts: list[int]
    """The tokens that each of these rows has seen."""


class KVCache:
    """One layer's keys and values, each as [rows, heads, capacity, head size]."""

    def __init__(self, spec: specs.Attention) -> None:
        self.keys = self.values = torch.empty(0, spec.kv_heads, 0, spec.head_size)

    def grow(self, rows: int, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        # A CPU never reads beyond a row's length, so the rest takes no memory. A mask would not hide NaN.
        is_masked = dispatch.best_kernel(device, dtype, self.keys.shape[3]) != "cpu"
        allocate = torch.zeros if is_masked else torch.empty

        def grown(old: Tensor) -> Tensor:
            new = allocate(rows, old.shape[1], capacity, old.shape[3], device=device, dtype=dtype)
            if len(old):
                new[:, :, : old.shape[2]] = old
            return new

        self.keys, self.values = grown(self.keys), grown(self.values)

    def save(self, row: int, length: int) -> tuple[Tensor, Tensor]:
        return self.keys[row, :, :length].clone(), self.values[row, :, :length].clone()

    def load(self, row: int, state: tuple[Tensor, Tensor] | None) -> None:
        for own, saved in zip((self.keys, self.values), state or (), strict=False):
            own[row, :, : saved.shape[1]] = saved


@dataclass
class CachedPlan:
    """The way to attend within one window, which the layers of a call share."""

    placement: Placement
    positions: Tensor
    window: int
    kernel: dispatch.Kernel
    has_sinks: bool
    own_kernels: Library | None

    @classmethod
    def of(cls, context: BatchContext, window: int | None, head_size: int, has_sinks: bool) -> "CachedPlan":
        placement, positions = context.batch[PLACEMENT], context.batch["position_ids"]
        longest, dtype = max(placement.starts) + context.length, compute_dtype(positions)
        kernel = dispatch.kernel_for(positions.device, dtype, head_size, has_sinks)
        fits = head_size % generation.MULTIPLE == 0 and dtype in generation.CACHE_TYPES
        applies = fits and kernel == "cpu" and (context.length <= _FEW_TOKENS or longest <= _FEW_KEYS)
        own = generation.generation_kernels(positions.device) if applies else None
        return cls(placement, positions, min(window or longest, longest), kernel, has_sinks, own)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, cache: KVCache, sinks: Tensor | None
    ) -> Tensor:
        """Add the new keys and values to the cache in place, and attend as `dispatch.attend` does."""
        keys, values = cache.keys, cache.values
        if (rows := self.placement.rows).start or not self.own_kernels:
            keys, values = keys[rows], values[rows]
        if self.own_kernels:
            arguments = (q, k, v), (keys, values), self._starts, self.window, rotation, sinks
            return generation.cached_attention(self.own_kernels, *arguments)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        q, keys, values = q.to(keys.dtype), keys.transpose(1, 2), values.transpose(1, 2)
        keys[self._indices], values[self._indices] = k.to(keys.dtype), v.to(keys.dtype)
        if self.kernel != "cpu" and (len(q) > 1 or q.shape[1] <= _FEW_TOKENS):
            return self._attend_together(q, keys, values, sinks)
        outputs = [
            dispatch.attend(q[row, None], keys[row, None, seen], values[row, None, seen], plan, sinks=sinks)
            for row, (seen, plan) in enumerate(self._by_row)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @cached_property
    def _starts(self) -> Tensor:
        return torch.tensor(self.placement.starts, dtype=torch.int32)

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        return torch.arange(len(self.positions), device=self.positions.device)[:, None], self.positions.long()

    @cached_property
    def _by_row(self) -> list[tuple[slice, dispatch.Plan]]:
        """The keys that each row sees, and the plan for them."""
        plans, tokens = [], self.positions.shape[1]
        for start in self.placement.starts:
            past = min(start, self.window - 1)
            mask = Mask(tokens, past, min(self.window, past + tokens), self.positions.device)
            plan = dispatch.Plan(mask, self.kernel, has_sinks=self.has_sinks)
            plans.append((slice(start - past, start + tokens), plan))
        return plans

    @cached_property
    def _together(self) -> tuple[slice, Tensor]:
        """The keys that any row sees, and the mask over them, as [rows, 1, tokens, keys]."""
        starts, size = self.placement.starts, _KEYS_MULTIPLE
        first = max(0, min(starts) - self.window + 1) // size * size
        end = -(-(max(starts) + self.positions.shape[1]) // size) * size
        behind = self.positions[:, None, :, None] - torch.arange(first, end, device=self.positions.device)
        return slice(first, end), (behind >= 0) & (behind < self.window)

    def _attend_together(self, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend for all rows under a mask. A group of heads counts as more queries, so no key is copied."""
        (rows, tokens, heads, size), (seen, mask) = q.shape, self._together
        keys, values, group = (
            keys[:, seen].transpose(1, 2),
            values[:, seen].transpose(1, 2),
            heads // keys.shape[2],
        )
        q = q.transpose(1, 2).reshape(rows, -1, group * tokens, size)
        mask = mask.repeat(1, 1, group, 1) if tokens > 1 else mask
        if sinks is None:
            y = F.scaled_dot_product_attention(q, keys, values, mask)
        else:
            scores = ((q * size**-0.5) @ keys.mT).float().masked_fill(~mask, -torch.inf)
            own = sinks.float()[:, None].expand(rows, -1, tokens).reshape(*scores.shape[:3], 1)
            y = torch.cat([scores, own], -1).softmax(-1)[..., :-1].to(values.dtype) @ values
        return y.reshape(rows, heads, tokens, size).transpose(1, 2).flatten(2)
