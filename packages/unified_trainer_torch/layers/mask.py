"""Which keys each query attends to, in the forms that attention's paths take. None has T x T elements."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unified_trainer.engine.protocol import Array
from unified_trainer.engine.targets import SHARED
from unified_trainer.models.forward import BatchContext
from unified_trainer_torch.layers.fused import Prefixes, reach_of

BLOCK = 512
"""The most queries for which a mask, or scores, exist at one time."""


class PrefixWindow(NamedTuple):
    """What a window needs to reach into a shared prefix, across the documents that lie in between."""

    position_ids: Tensor
    keys: tuple[int, int]
    """The keys that it may reach, in whole blocks, so that a compiled block has few programs."""


@dataclass
class Mask:
    """A mask in which a token sees up to `window` tokens, of its document and its row's prefix."""

    length: int
    past: int
    window: int
    device: torch.device
    segment_ids: Tensor | None = None
    host_segment_ids: Array | None = None
    """The ids on the host, so that nothing waits for the device. A compiled block must not read them."""
    prefix_window: PrefixWindow | None = None

    @classmethod
    def of(cls, context: BatchContext, window: int | None) -> "Mask":
        seen, on_host = context.past + context.length, context.host_segment_ids
        if on_host is None and context.segment_ids is not None:
            on_host = context.segment_ids.cpu().numpy()
        window, device = min(window or seen, seen), context.input_ids.device
        mask = cls(context.length, context.past, window, device, context.segment_ids, on_host)
        if window < seen and mask.longest_prefix:
            assert context.position_ids is not None
            start, end = mask._prefix_keys
            mask.prefix_window = PrefixWindow(
                context.position_ids, (start - start % BLOCK, end + -end % BLOCK)
            )
        return mask

    @property
    def is_causal(self) -> bool:
        """True for the plain causal mask, which every kernel applies by itself."""
        return self.segment_ids is None and not self.past and self.window == self.length

    @cached_property
    def _prefix_lengths(self) -> Array:
        ids = self.host_segment_ids
        return np.zeros(1, np.int32) if ids is None else (ids == SHARED).sum(1, dtype=np.int32)

    @cached_property
    def longest_prefix(self) -> int:
        return int(self._prefix_lengths.max())

    @property
    def _prefix_keys(self) -> tuple[int, int]:
        """The span of keys that documents see in the prefixes of all rows."""
        lengths, longest = self._prefix_lengths, self.longest_prefix
        return max(0, int(lengths.min(where=lengths > 0, initial=longest)) - self.window + 1), longest

    @property
    def prefixes(self) -> Prefixes | None:
        """The shared prefixes for a CPU's kernel, if there are any."""
        return Prefixes(torch.from_numpy(self._prefix_lengths), self.window) if self.longest_prefix else None

    def reach(self, rows: int) -> Tensor:
        """Return the number of keys that each query sees in its own document, on a CPU, without a past."""
        ids = self.segment_ids
        return reach_of(rows, self.length, self.window, None if ids is None else ids != ids.roll(1, 1))

    def build(self, queries: tuple[int, int], keys: list[tuple[int, int]]) -> Tensor:
        """Return the mask as booleans, for one span of queries and these spans of keys."""
        key_indices = torch.cat([torch.arange(*span, device=self.device) for span in keys])
        behind = torch.arange(*queries, device=self.device)[:, None] - key_indices
        is_earlier = behind >= 0
        if self.prefix_window is not None:
            positions = self.prefix_window.position_ids
            behind = positions[:, None, slice(*queries), None] - positions[:, None, None, key_indices]
        mask = is_earlier & (behind < self.window)
        if self.segment_ids is None:
            return mask
        of_query = self.segment_ids[:, None, slice(*queries), None]
        of_key = self.segment_ids[:, None, None, key_indices]
        return mask & ((of_query == of_key) | (of_key == SHARED))

    def build_dense(self) -> Tensor:
        seen = self.past + self.length
        return self.build((self.past, seen), [(0, seen)])

    dense = cached_property(build_dense)

    def visible_keys(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield spans with all keys that the queries from `first` to `stop` see, each within one block."""
        earliest = max(0, first - self.window + 1)
        prefix = (0, 0) if self.prefix_window is None else self.prefix_window.keys
        if not torch.compiler.is_compiling() and self.host_segment_ids is not None:
            is_own = self.host_segment_ids[:, : first + 1] == self.host_segment_ids[:, first, None]
            earliest, prefix = max(earliest, int(is_own.argmax(1).min())), self._prefix_keys
        for start, end in ((prefix[0], min(prefix[1], earliest)), (earliest, stop)):
            if start >= end:
                continue
            for block in range(start - start % BLOCK, end, BLOCK):
                yield max(start, block), min(end, block + BLOCK)
