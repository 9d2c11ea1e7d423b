"""A recurrent layer's `Lookback`, whose gradients add the copies of a token in a fixed order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from unified_trainer.models.chunks import scan_by_loop
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lookback import Lookback
from unified_trainer.models.tuned_state import carry_initial_state


def build_lookback(context: BatchContext) -> Lookback:
    found = Lookback.of(context, torch, _take, _carry_initial)
    return found if found.reset is None else replace(found, reset=found.reset.contiguous())


@torch.compiler.disable  # It would unroll the loop over the chunks.
def _carry_initial(inputs: Sequence[Tensor], initial: Tensor, reset: Tensor) -> tuple[Tensor, Tensor]:
    scan, widened = scan_by_loop(torch.stack, torch.unbind), [x.float() for x in inputs]
    with torch.autocast(reset.device.type, enabled=False):
        y, state = carry_initial_state(torch, scan, widened, initial.float(), reset)
    return y.to(inputs[0].dtype), state


def _take(x: Tensor, indices: Tensor) -> Tensor:
    """Look tokens up as in an embedding. The gradients of indexing and of `gather` may use atomic adds."""
    rows, tokens = x.shape[:2]
    flat = indices + tokens * torch.arange(rows, device=x.device)[:, None]
    look_up = _CompiledEmbedding.apply if torch.compiler.is_compiling() else F.embedding
    return look_up(flat, x.reshape(rows * tokens, -1)).view(*indices.shape, *x.shape[2:])


@torch.library.custom_op("unified_trainer::embedding_gradient", mutates_args=())
def _embedding_gradient(upstream: Tensor, indices: Tensor, count: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(upstream, indices, count, -1, False)


@_embedding_gradient.register_fake
def _(upstream: Tensor, indices: Tensor, count: int) -> Tensor:
    return upstream.new_empty(count, upstream.shape[-1])


class _CompiledEmbedding(torch.autograd.Function):
    """An embedding whose gradient is hidden from the compiler, which would make atomic adds of it."""

    @staticmethod
    def forward(ctx: Any, indices: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.count = len(table)
        return F.embedding(indices, table)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        [indices] = ctx.saved_tensors
        return None, _embedding_gradient(upstream, indices, ctx.count)
