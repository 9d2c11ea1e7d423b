"""The attention layer. `dispatch.attend` chooses how it is computed."""

from typing import Any

import torch
from torch import Tensor, nn

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.rope import Rope
from unified_trainer_torch.device import to_device
from unified_trainer_torch.layers.base import Layer, build_linear, build_norm, position_ids
from unified_trainer_torch.layers.dispatch import KVCache, Plan, attend
from unified_trainer_torch.layers.elementwise import Rotation

Inputs = tuple[Plan, Rotation | None]


class Attention(Layer):
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module

    def __init__(self, spec: specs.Attention) -> None:
        super().__init__()
        self.spec = spec
        for projection in spec.projections():
            self.add_module(projection.name, build_linear(projection))
        for norm in spec.norms():
            self.add_module(norm.name, build_norm(norm))

    def prepare(self, context: BatchContext, cache: KVCache | None) -> Inputs:
        rotation = context.once(_rotation, self.spec.rope) if self.spec.rope else None
        return context.once(Plan.of, self.spec.window, self.spec.head_size), rotation

    def new_cache(self) -> KVCache:
        return KVCache()

    def forward(self, x: Tensor, carry: Any, inputs: Inputs, cache: KVCache | None) -> tuple[Tensor, Any]:
        spec, by_head = self.spec, (-1, self.spec.head_size)
        if spec.fused_name:
            fused = torch.unflatten(getattr(self, spec.fused_name)(x), -1, by_head)
            q, k, v = fused.split([spec.heads, spec.kv_heads, spec.kv_heads], 2)
        else:
            projections = self.q_proj, self.k_proj, self.v_proj
            q, k, v = (torch.unflatten(layer(x), -1, by_head) for layer in projections)
        if spec.qk_norm_eps is not None:
            q, k = self.q_norm(q.float()).to(v.dtype), self.k_norm(k.float()).to(v.dtype)
        return getattr(self, spec.output_name)(attend(q, k, v, *inputs, cache)), carry


def _rotation(context: BatchContext, rope: Rope) -> Rotation:
    positions = context.once(position_ids)
    angles = positions[..., None, None] * to_device(rope.frequencies(), positions.device)
    return angles.cos(), angles.sin()
