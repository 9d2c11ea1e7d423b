"""`attend`, the one function that computes attention. Every machine-specific path lies behind it."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.engine.targets import SHARED, document_lengths
from unified_trainer.models.forward import BatchContext
from unified_trainer_torch.frozen import recomputable
from unified_trainer_torch.layers import fused
from unified_trainer_torch.layers.elementwise import Rotation, rotate

_LONG_DOCUMENT = 48
"""The mean length from which a CPU attends faster to one document at a time than with a mask."""


@dataclass
class KVCache:
    """The keys and values of the tokens so far, as [rows, heads, tokens, head size]."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        self.keys, self.values = keys, values
        return keys, values


class _Documents(NamedTuple):
    """The documents of all rows, one after another."""

    lengths: list[int]
    prefixes: list[int | None]
    """For each document, the index of its row's shared prefix, which it also attends to, or None."""


@dataclass
class Mask:
    """A mask in which a token sees up to `window` tokens, of its document and its row's prefix."""

    length: int
    past: int
    window: int
    segment_ids: Tensor | None
    device: torch.device

    @classmethod
    def of(cls, context: BatchContext, window: int | None) -> "Mask":
        seen = context.past + context.length
        window = min(window or seen, seen)
        return cls(context.length, context.past, window, context.segment_ids, context.input_ids.device)

    def build_dense(self) -> Tensor | None:
        """Return the mask as booleans, or None if it is the plain causal one."""
        if self.segment_ids is None and not self.past and self.window == self.length:
            return None
        keys = torch.arange(self.past + self.length, device=self.device)
        behind = keys[self.past :, None] - keys
        mask = (behind >= 0) & (behind < self.window)
        if self.segment_ids is None:
            return mask
        of_query, of_key = self.segment_ids[:, None, :, None], self.segment_ids[:, None, None, :]
        return mask & ((of_query == of_key) | (of_key == SHARED))

    dense = cached_property(build_dense)

    @cached_property
    def long_documents(self) -> _Documents | None:
        """The documents, if a CPU should take them one at a time."""
        if self.segment_ids is None or not self.segment_ids.is_cpu:
            return None
        documents = _Documents([], [])
        for row in self.segment_ids.numpy():
            lengths = document_lengths(row[None])
            prefix = len(documents.lengths) if row[0] == SHARED else None
            documents.lengths.extend(lengths)
            documents.prefixes.extend([None] + [prefix] * (len(lengths) - 1))
        are_long = self.segment_ids.numel() >= _LONG_DOCUMENT * len(documents.lengths)
        return documents if are_long and max(documents.lengths) <= self.window else None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    rotation: Rotation | None = None,
    cache: KVCache | None = None,
) -> Tensor:
    """Rotate q and k, and attend: from [rows, tokens, heads, head size] to [rows, tokens, width]."""
    if torch.compiler.is_compiling():
        return _attend_rows(q, k, v, mask.build_dense(), rotation, cache)
    if mask.long_documents is None:
        return _attend_rows(q, k, v, mask.dense, rotation, cache)
    if rotation is not None:
        q, k = rotate(q, rotation), rotate(k, rotation)
    outputs = list(_attend_documents(q, k, v, mask.long_documents))
    return recomputable(_join(*outputs).view(*q.shape[:2], -1), _join, *outputs)


def _attend_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    rotation: Rotation | None = None,
    cache: KVCache | None = None,
) -> Tensor:
    if mask is None and cache is None and (kernels := fused.attention_kernels_for(k)):
        cos, sin = rotation or (None, None)
        return fused.FusedAttention.apply(kernels, q, k, v, cos, sin).flatten(2)
    if rotation is not None:
        q, k = rotate(q, rotation), rotate(k, rotation)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.extend(k, v)
    if q.is_cuda and k.shape[1] != q.shape[1] and (mask is not None or q.dtype == torch.float32):
        # Flash attention does not apply here, and the memory-efficient kernel takes no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    grouped = k.shape[1] != q.shape[1]
    # On a CPU, the kernel's backward pass is about five times slower in half precision than in fp32.
    upcast = q.device.type == "cpu" and q.dtype != torch.float32
    with torch.autocast("cpu", enabled=False) if upcast else nullcontext():
        if upcast:
            q, k, v = q.float(), k.float(), v.float()
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
    return mixed.transpose(1, 2).flatten(2)


def _attend_documents(q: Tensor, k: Tensor, v: Tensor, documents: _Documents) -> Iterator[Tensor]:
    queries, keys, values = (x.flatten(0, 1)[None].split(documents.lengths, 1) for x in (q, k, v))
    for index, prefix in enumerate(documents.prefixes):
        if prefix is None:
            yield _attend_rows(queries[index], keys[index], values[index], None)
            continue
        k, v = (torch.cat([x[prefix], x[index]], 1) for x in (keys, values))
        mask = torch.ones(documents.lengths[index], k.shape[1], dtype=torch.bool)
        yield _attend_rows(queries[index], k, v, mask.tril(documents.lengths[prefix]))


def _join(*outputs: Tensor) -> Tensor:
    return torch.cat(outputs, 1)
