"""A few rows of a frozen embedding or head that train. They take the place of its own in each result."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.models.adapter import AdapterPlan
from unified_trainer_torch.frozen_matrix import FrozenMatrix


def add_token_rows(model: nn.Module, plan: AdapterPlan) -> None:
    """Give the layers their rows, and hooks that apply them. A tied head shares its embedding's."""
    outline, modules = plan.outline, dict(model.named_modules())
    for table, ids in plan.rows.items():
        rows = nn.Parameter(
            torch.zeros(plan.rows_shape(table), device=matrix_of(modules[table]).stored.device)
        )
        for name in {table, outline.head if table == outline.head_table else table} & modules.keys():
            layer: Any = modules[name]
            layer.token_rows, layer.token_ids = rows, ids
            layer.register_forward_hook(with_trained_logits if name == outline.head else _with_trained_rows)


def with_trained_logits(head: Any, arguments: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    ids = _on_device(head.token_ids, logits.device)
    change = head.token_rows - matrix_of(head).rows(ids)
    return logits.index_add(-1, ids, F.linear(arguments[0], change).to(logits.dtype))


def _with_trained_rows(embedding: Any, arguments: tuple[Tensor, ...], looked_up: Tensor) -> Tensor:
    """Replace the rows. An embedding of Transformers that scales them has its factor in `embed_scale`."""
    is_token = arguments[0][..., None] == _on_device(embedding.token_ids, looked_up.device)
    rows = F.embedding(is_token.byte().argmax(-1), embedding.token_rows) * getattr(
        embedding, "embed_scale", 1
    )
    return torch.where(is_token.any(-1, keepdim=True), rows.to(looked_up.dtype), looked_up)


def matrix_of(layer: Any) -> FrozenMatrix:
    return layer.matrix if hasattr(layer, "stored") else FrozenMatrix(layer.weight)


@cache
def _on_device(ids: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(ids, device=device)
