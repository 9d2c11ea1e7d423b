"""The attention layer. `dispatch.attend` chooses how it is computed."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from unified_trainer.models import specs
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.rope import Rope
from unified_trainer_mlx.layers.base import Layer, build_linear, build_norm
from unified_trainer_mlx.layers.dispatch import KVCache, attend
from unified_trainer_mlx.layers.mask import Mask, build_mask

Rotate = Callable[[mx.array], mx.array]
Inputs = tuple[Mask, Rotate | None]


class Attention(Layer):
    def __init__(self, spec: specs.Attention, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec = spec
        for projection in spec.projections():
            self[projection.name] = build_linear(projection, dtype)
        for norm in spec.norms():
            self[norm.name] = build_norm(norm, dtype)

    def prepare(self, context: BatchContext, cache: KVCache | None) -> Inputs:
        rotate = context.once(_rotation, self.spec.rope) if self.spec.rope else None
        return context.once(build_mask, self.spec.window), rotate

    def new_cache(self) -> KVCache:
        return KVCache()

    def __call__(
        self, x: mx.array, carry: Any, inputs: Inputs, cache: KVCache | None
    ) -> tuple[mx.array, Any]:
        spec, (mask, rotate) = self.spec, inputs
        projected: Any
        if spec.fused_name:
            queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
            projected = mx.split(self[spec.fused_name](x), [queries, queries + keys], -1)
        else:
            projected = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        q, k, v = (mx.unflatten(y, -1, (-1, spec.head_size)).swapaxes(1, 2) for y in projected)
        if spec.qk_norm_eps is not None:
            q, k = self.q_norm(q).astype(v.dtype), self.k_norm(k).astype(v.dtype)
        if rotate:
            q, k = rotate(q), rotate(k)
        return self[spec.output_name](attend(q, k, v, mask, cache)), carry


def _rotation(context: BatchContext, rope: Rope) -> Rotate:
    """Return the function that rotates queries or keys. MLX's own kernel takes only consecutive positions."""
    if context.position_ids is None:
        periods = mx.array(1 / rope.frequencies())  # Which MLX calls frequencies
        return lambda x: mx.fast.rope(
            x, rope.head_size, traditional=False, base=None, scale=1.0, offset=context.past, freqs=periods
        )
    angles = context.position_ids[:, None, :, None] * mx.array(rope.frequencies())
    cos, sin = mx.cos(angles), mx.sin(angles)

    def rotate(x: mx.array) -> mx.array:
        first, second = mx.split(x, 2, -1)
        return mx.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    return rotate
