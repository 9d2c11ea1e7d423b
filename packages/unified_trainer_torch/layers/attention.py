"""The attention layer. `dispatch.attend` chooses how it is computed, or with a cache a `CachedPlan`."""

from typing import Any

import torch
from torch import Tensor, nn

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext, add_layers
from unified_trainer.models.rope import Rope
from unified_trainer_torch.cpu_matmul import linears
from unified_trainer_torch.device import to_device
from unified_trainer_torch.layers.base import Layer, build_linear, build_norm, position_ids
from unified_trainer_torch.layers.dispatch import Plan, attend
from unified_trainer_torch.layers.elementwise import Rotation, rotate
from unified_trainer_torch.layers.kv_cache import CachedPlan, KVCache

Inputs = tuple[Plan | CachedPlan, Rotation | None]


class Attention(Layer):
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module
    v_norm: nn.Module

    def __init__(self, spec: specs.Attention) -> None:
        super().__init__()
        self.spec = spec
        add_layers(self, build_linear, *spec.projections())
        add_layers(self, build_norm, *spec.norms())
        self.sinks = nn.Parameter(torch.zeros(spec.heads)) if spec.sinks else None

    def prepare(self, context: BatchContext, cache: KVCache | None) -> Inputs:
        rotation = context.once(_rotation, self.spec.rope) if self.spec.rope else None
        plan_of = Plan.of if cache is None else CachedPlan.of
        return context.once(plan_of, self.spec.window, self.spec.head_size, self.spec.sinks), rotation

    def new_cache(self) -> KVCache:
        return KVCache(self.spec)

    def forward(self, x: Tensor, carry: Any, inputs: Inputs, cache: KVCache | None) -> tuple[Tensor, Any]:
        spec, (plan, rotation), gate = self.spec, inputs, None
        if spec.fused_name:
            fused = self._heads(getattr(self, spec.fused_name)(x))
            q, k, v = fused.split([spec.heads, spec.kv_heads, spec.kv_heads], 2)
        elif spec.reuses_kv:
            q, (k, v) = self._heads(self.q_proj(x)), carry[spec.reuses_kv]
        else:
            q, k, v = self._project(x)
        if spec.stores_kv:
            carry = {**(carry or {}), spec.stores_kv: (k, v)}
        if spec.output_gate:
            q, gate = torch.unflatten(q, 2, (-1, 2)).unbind(3)
        if spec.qk_norm:
            q = self.q_norm(q)
        q = (q if spec.query_factor == 1 else q * spec.query_factor).to(v.dtype)
        if rotation and spec.rope and (size := spec.rope.size) < spec.head_size:
            q, k = (torch.cat([rotate(y[..., :size], rotation), y[..., size:]], -1) for y in (q, k))
            rotation = None
        if isinstance(plan, Plan):
            y = attend(q, k, v, plan, rotation, self.sinks)
        else:
            assert cache is not None
            y = plan.attend(q, k, v, rotation, cache, self.sinks)
        return getattr(self, spec.output_name)(y if gate is None else y * gate.sigmoid().flatten(2)), carry

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        spec = self.spec
        if spec.values_from_keys:
            q, k = map(self._heads, linears(x, self.q_proj, self.k_proj))
            v = k
        else:
            q, k, v = map(self._heads, linears(x, self.q_proj, self.k_proj, self.v_proj))
        if spec.qk_norm:
            k = self.k_norm(k).to(v.dtype)
        return q, k, self.v_norm(v).to(v.dtype) if spec.norms_values else v

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.spec.head_size))


def _rotation(context: BatchContext, rope: Rope) -> Rotation:
    positions = context.once(position_ids)
    angles = positions[..., None, None] * to_device(rope.frequencies(), positions.device)
    return angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
