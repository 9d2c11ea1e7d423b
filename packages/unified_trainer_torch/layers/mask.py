"""Which keys each query attends to, in the forms that attention's paths take. None has T x T elements."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from unified_trainer.engine.protocol import Array
from unified_trainer.engine.targets import SHARED
from unified_trainer.models.forward import BatchContext
from unified_trainer_torch.layers.fused import reach_of

BLOCK = 512
"""The most queries for which a mask, or scores, exist at one time."""


@dataclass
class Mask:
    """A mask in which a token sees up to `window` tokens, of its document and its row's prefix."""

    length: int
    past: int
    window: int
    device: torch.device
    segment_ids: Tensor | None = None
    host_segment_ids: Array | None = None
    """The same on the host, so that nothing waits for the device. A compiled block must not read them."""

    @classmethod
    def of(cls, context: BatchContext, window: int | None) -> "Mask":
        seen, on_host = context.past + context.length, context.host_segment_ids
        if on_host is None and context.segment_ids is not None:
            on_host = context.segment_ids.cpu().numpy()
        window = min(window or seen, seen)
        return cls(
            context.length, context.past, window, context.input_ids.device, context.segment_ids, on_host
        )

    @property
    def is_causal(self) -> bool:
        """True for the plain causal mask, which every kernel applies by itself."""
        return self.segment_ids is None and not self.past and self.window == self.length

    @cached_property
    def longest_prefix(self) -> int:
        return 0 if self.host_segment_ids is None else int((self.host_segment_ids == SHARED).sum(1).max())

    def reach(self, rows: int) -> Tensor:
        """Return the number of keys that each query sees, on a CPU, without a past or a shared prefix."""
        ids = self.segment_ids
        return reach_of(rows, self.length, self.window, None if ids is None else ids != ids.roll(1, 1))

    def build(self, queries: tuple[int, int], keys: list[tuple[int, int]]) -> Tensor:
        """Return the mask as booleans, for one span of queries and these spans of keys."""
        key_indices = torch.cat([torch.arange(*span, device=self.device) for span in keys])
        behind = torch.arange(*queries, device=self.device)[:, None] - key_indices
        mask = (behind >= 0) & (behind < self.window)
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
        earliest, prefix = max(0, first - self.window + 1), 0
        if not torch.compiler.is_compiling() and self.host_segment_ids is not None:
            is_own = self.host_segment_ids[:, : first + 1] == self.host_segment_ids[:, first, None]
            earliest = max(earliest, int(is_own.argmax(1).min()))
            prefix = min(self.longest_prefix, earliest)
        for start, end in ((0, prefix), (earliest, stop)):
            for block in range(start - start % BLOCK, end, BLOCK):
                yield max(start, block), min(end, block + BLOCK)
