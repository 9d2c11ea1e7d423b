"""`attend`, the one function that computes attention. Every machine-specific path lies behind it.

No path keeps all scores, or a mask of them all, for the backward pass.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from unified_trainer.engine.targets import SHARED, document_lengths
from unified_trainer.kernels.operators import Kernels
from unified_trainer.models.forward import BatchContext
from unified_trainer_torch.device import compute_dtype
from unified_trainer_torch.frozen_matrix import recomputable
from unified_trainer_torch.layers import fused
from unified_trainer_torch.layers.elementwise import Rotation, rotate
from unified_trainer_torch.layers.mask import BLOCK, Mask

if TYPE_CHECKING:
    from unified_trainer_torch.layers.varlen import Varlen

Kernel = Literal["flash", "efficient", "cpu", "unfused"]
"""What `scaled_dot_product_attention` runs on a device. Only the last keeps its scores."""

_LONG_DOCUMENT = 48
"""The mean length from which a CPU attends faster to one document at a time than with a mask."""
_SINK_CHANNELS = 8
"""What sinks add to each head. One would do, but a GPU's kernels take multiples of this."""


@cache
def best_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    """Return the best kernel that can train on a device. MPS has fused ones only for inference."""
    if device.type != "cuda":
        return "cpu" if device.type == "cpu" else "unfused"
    with torch.enable_grad():
        x = torch.empty(1, 1, 8, head_size, dtype=dtype, device=device, requires_grad=True)
        call = torch.backends.cuda.SDPAParams(x, x, x, None, 0.0, True, False)
        if head_size % 8 == 0 and torch.backends.cuda.can_use_flash_attention(call):
            return "flash"
        return "efficient" if torch.backends.cuda.can_use_efficient_attention(call) else "unfused"


def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int, has_sinks: bool) -> Kernel:
    return best_kernel(device, dtype, head_size + _SINK_CHANNELS if has_sinks else head_size)


class _Document(NamedTuple):
    plan: "Plan"
    prefix: int | None
    """The index of its row's shared prefix, which it also attends to."""


@dataclass
class Plan:
    """The way to compute attention under one mask. It is made outside a compiled block."""

    mask: Mask
    kernel: Kernel
    varlen: "Varlen | None" = None
    has_sinks: bool = False
    """A sink is a key that every query sees, which only a mask can say."""

    @classmethod
    def of(cls, context: BatchContext, window: int | None, head_size: int, has_sinks: bool = False) -> "Plan":
        mask = Mask.of(context, window)
        kernel = kernel_for(mask.device, compute_dtype(context.input_ids), head_size, has_sinks)
        if kernel == "flash" and not (has_sinks or mask.is_causal or mask.past or mask.longest_prefix):
            from unified_trainer_torch.layers.varlen import Varlen

            return cls(mask, kernel, Varlen.of(mask, len(context.input_ids)))
        return cls(mask, kernel, has_sinks=has_sinks)

    @property
    def path(self) -> Literal["varlen", "causal", "masked", "blocks"]:
        if self.varlen is not None:
            return "varlen"
        if self.kernel == "unfused":
            return "blocks"
        if self.mask.is_causal and not self.has_sinks:
            return "causal"
        return "masked" if self.mask.length <= BLOCK else "blocks"

    def describe(self, q: Tensor, *, compiled: bool) -> str:
        """Name the path that `attend` takes for queries of this shape and type."""
        if not compiled and _own_kernels(q, self):
            return "C++"
        if not compiled and self.documents:
            return "cpu by document"
        takes_no_mask = self.kernel == "flash" and self.path in ("masked", "blocks")
        return f"{'efficient' if takes_no_mask else self.kernel} {self.path}"

    @cached_property
    def documents(self) -> list[_Document]:
        """The documents of all rows, if a CPU should take them one at a time."""
        segment_ids = self.mask.host_segment_ids
        if segment_ids is None or self.kernel != "cpu":
            return []
        lengths = document_lengths(segment_ids)
        if segment_ids.size < _LONG_DOCUMENT * len(lengths) or max(lengths) > self.mask.window:
            return []
        documents: list[_Document] = []
        for row in segment_ids:
            prefix, past = None, 0
            for length in document_lengths(row[None]):
                mask = Mask(length, past, min(self.mask.window, past + length), self.mask.device)
                documents.append(_Document(Plan(mask, "cpu", has_sinks=self.has_sinks), prefix))
                if prefix is None and row[0] == SHARED:
                    prefix, past = len(documents) - 1, length
        return documents


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    rotation: Rotation | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Rotate q and k, and attend: from [rows, tokens, heads, head size] to [rows, tokens, width]."""
    if torch.compiler.is_compiling() or not plan.documents or _own_kernels(q, plan):
        return _attend_rows(q, k, v, plan, sinks, rotation)
    if rotation is not None:
        q, k = rotate(q, rotation), rotate(k, rotation)
    outputs = list(_attend_documents(q, k, v, plan.documents, sinks))
    return recomputable(_join(*outputs).view(*q.shape[:2], -1), _join, *outputs)


def _own_kernels(q: Tensor, plan: Plan) -> Kernels | None:
    """Return our C++ kernels if they apply. They take windows, documents, shared prefixes and sinks."""
    kernels = fused.attention_kernels_for(q) if plan.kernel == "cpu" else None
    return kernels if kernels and not plan.mask.past else None


def _attend_documents(
    q: Tensor, k: Tensor, v: Tensor, documents: list[_Document], sinks: Tensor | None
) -> Iterator[Tensor]:
    lengths = [document.plan.mask.length for document in documents]
    queries, keys, values = (x.flatten(0, 1)[None].split(lengths, 1) for x in (q, k, v))
    for index, (plan, prefix) in enumerate(documents):
        k, v = (x[index] if prefix is None else _join(x[prefix], x[index]) for x in (keys, values))
        yield _attend_rows(queries[index], k, v, plan, sinks)


def _join(*parts: Tensor) -> Tensor:
    return torch.cat(parts, 1)


def _attend_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    sinks: Tensor | None,
    rotation: Rotation | None = None,
) -> Tensor:
    mask, path = plan.mask, plan.path
    if kernels := _own_kernels(q, plan):
        y = fused.attention(kernels, q, k, v, mask.reach(len(q)), rotation, sinks, mask.prefixes)
        return y.flatten(2)
    if rotation is not None:
        q, k = rotate(q, rotation), rotate(k, rotation)
    heads = [x.transpose(1, 2) for x in (q, k, v)]
    if plan.varlen is not None:
        return plan.varlen.attend(q, k, v)
    if path == "blocks":
        return _join(*_attend_blocks(plan, sinks, *heads))
    if path == "causal":
        return _sdpa(plan.kernel, None, None, *heads)
    return _sdpa(
        plan.kernel, mask.build_dense() if torch.compiler.is_compiling() else mask.dense, sinks, *heads
    )


def _attend_blocks(plan: Plan, sinks: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Tensor]:
    """Yield the output of each block of queries. The backward pass computes its mask and scores again."""
    # The gradient of a slice is as large as what it is cut from, so spans are cut from blocks.
    key_blocks, value_blocks = k.split(BLOCK, 2), v.split(BLOCK, 2)
    for index, queries in enumerate(q.split(BLOCK, 2)):
        first = plan.mask.past + index * BLOCK
        own = first, first + queries.shape[2]
        spans = list(plan.mask.visible_keys(*own))
        keys, values = (
            [blocks[start // BLOCK].narrow(2, start % BLOCK, end - start) for start, end in spans]
            for blocks in (key_blocks, value_blocks)
        )
        arguments = plan, own, spans, sinks, queries, keys, values
        yield checkpoint(_attend_block, *arguments, use_reentrant=False, preserve_rng_state=False)


def _attend_block(
    plan: Plan,
    own: tuple[int, int],
    spans: list[tuple[int, int]],
    sinks: Tensor | None,
    queries: Tensor,
    keys: list[Tensor],
    values: list[Tensor],
) -> Tensor:
    return _sdpa(
        plan.kernel, plan.mask.build(own, spans), sinks, queries, torch.cat(keys, 2), torch.cat(values, 2)
    )


def _sdpa(
    kernel: Kernel, mask: Tensor | None, sinks: Tensor | None, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Attend with torch's function, from [rows, heads, tokens, head size] to [rows, tokens, width]."""
    group, size = q.shape[1] // k.shape[1], q.shape[-1]
    if group > 1 and (kernel == "efficient" or (kernel == "flash" and mask is not None)):
        # Flash attention does not apply here, and the memory-efficient kernel takes no grouped heads.
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    # On a CPU, the kernel's backward pass is about five times slower in half precision than in fp32.
    upcast = kernel == "cpu" and q.dtype != torch.float32
    with torch.autocast("cpu", enabled=False) if upcast else nullcontext():
        if upcast:
            q, k, v = q.float(), k.float(), v.float()
        if sinks is not None and mask is not None:
            q, k, v, mask = _with_sinks(sinks * size**0.5, q, k, v, mask)
        options: Any = {"is_causal": mask is None, "scale": size**-0.5, "enable_gqa": group > 1}
        mixed = F.scaled_dot_product_attention(q, k, v, mask, **options)
    return (mixed if sinks is None else mixed[..., :size]).transpose(1, 2).flatten(2)


def _with_sinks(products: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """Add a key without a value, whose product with each head's queries is given. torch takes no sinks.

    The product lies in a new channel of the queries, which only that key reads.
    """
    channels = F.pad(products[:, None, None], (0, _SINK_CHANNELS - 1)).to(q.dtype)
    k, v = (F.pad(x, (0, _SINK_CHANNELS, 0, 1)) for x in (k, v))
    k[..., -1, q.shape[-1]] = 1
    return torch.cat([q, channels.expand(*q.shape[:-1], -1)], -1), k, v, F.pad(mask, (0, 1), value=True)
