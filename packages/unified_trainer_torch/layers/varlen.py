"""Flash attention over documents of unlike lengths. Importing it takes a second, so only a GPU does."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from unified_trainer.engine.targets import document_lengths
from unified_trainer_torch.device import to_device
from unified_trainer_torch.layers.mask import Mask

# GPU images often come with an older torch, which takes grouped heads unasked.
_OPTIONS: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass
class Varlen:
    """The documents of all rows, one after another. One compiled program serves any number of any lengths."""

    starts: Tensor
    """The index of each document's first token, and then the number of tokens."""
    longest: Tensor
    """A tensor as long as the longest document. For a plain number, each value would be compiled anew."""
    earlier_keys: int
    """The most tokens before it that a token sees, or -1 for all."""

    @classmethod
    def of(cls, mask: Mask, rows: int) -> "Varlen":
        segment_ids = mask.host_segment_ids
        lengths = [mask.length] * rows if segment_ids is None else document_lengths(segment_ids)
        starts = to_device(np.cumsum([0, *lengths], dtype=np.int32), mask.device)
        longest = starts.new_empty(max(2, *lengths))  # A size of 1 is never dynamic.
        for tensor in (starts, longest):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return cls(starts, longest, mask.window - 1 if mask.window < mask.length else -1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend, from [rows, tokens, heads, head size] to [rows, tokens, width]."""
        queries, keys, values = (x.flatten(0, 1).contiguous() for x in (q, k, v))
        starts, longest, window = self.starts, self.longest.shape[0], (self.earlier_keys, 0)
        mixed: Any = varlen_attn(
            queries, keys, values, starts, starts, longest, longest, window_size=window, **_OPTIONS
        )
        return mixed.reshape(*q.shape[:2], -1)
