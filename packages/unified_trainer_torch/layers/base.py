"""The base class of a block's layers, and the plain modules that they are made of."""

from typing import Any

import torch
from torch import Tensor, nn

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext
from unified_trainer_torch.layers.elementwise import LayerNorm, RMSNorm


class Layer(nn.Module):
    """A mixer or a feed-forward layer, as `models.forward` describes them."""

    def prepare(self, context: BatchContext, cache: Any) -> Any:
        return None

    def new_cache(self) -> Any:
        return None


def build_linear(spec: specs.Linear) -> nn.Module:
    return nn.Linear(spec.inputs, spec.outputs, spec.bias)


def build_norm(spec: specs.Norm) -> nn.Module:
    return LayerNorm(spec.width, spec.eps) if spec.kind == "layer" else RMSNorm(spec)


def build_embedding(spec: specs.Embedding) -> nn.Module:
    return nn.Embedding(spec.count, spec.width)


def position_ids(context: BatchContext) -> Tensor:
    if context.position_ids is not None:
        return context.position_ids
    return torch.arange(context.past, context.past + context.length, device=context.input_ids.device)[None]
