"""Adapters on matrices that a module of Transformers reads itself, as its routers and stacked experts do.

The module is shown the merged matrix for the time of each call, as in PEFT.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from unified_trainer.models.adapter import AdapterPlan
from unified_trainer_torch.grouped import StackedLinear


def adapt_parameter(model: nn.Module, plan: AdapterPlan, layer: str) -> None:
    path, _, leaf = plan.outline.matrix_of(layer).rpartition(".")
    owner: Any = model.get_submodule(path)
    lora, device = plan.layers[layer], getattr(owner, leaf).device
    *experts, outputs, inputs = lora.shape
    linear: Any = partial(StackedLinear, experts[0]) if experts else nn.Linear
    holder = owner
    if leaf != "weight":  # The factors' names continue the parameter's, which a lookup still finds first.
        holder = owner._modules[leaf] = nn.Module()
    holder.lora_A = linear(inputs, lora.rank, bias=False, device=device)
    holder.lora_B = linear(lora.rank, outputs, bias=False, device=device)
    forward: Callable[..., Any] = owner.forward

    def forward_with_adapter(*arguments: Any, **options: Any) -> Any:
        change = (holder.lora_B.weight * lora.scale) @ holder.lora_A.weight
        vars(owner)[leaf] = owner._parameters[leaf] + (
            change.mT if layer in plan.outline.transposed else change
        )
        try:
            return forward(*arguments, **options)
        finally:
            del vars(owner)[leaf]

    owner.forward = torch.compiler.disable(forward_with_adapter)
