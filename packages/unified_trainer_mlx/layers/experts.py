"""A mixture of experts. Tokens are sorted by expert, so none is dropped and no idle expert is computed."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models import expert_specs
from unified_trainer.models.balancing import Documents, balance
from unified_trainer.models.forward import Auxiliary, BatchContext
from unified_trainer_mlx.layers.base import Layer, RMSNorm, build_linear
from unified_trainer_mlx.layers.mlp import MLP, gated
from unified_trainer_mlx.layers.scan import unstack
from unified_trainer_mlx.layers.stacked import StackedLinear

Output = tuple[mx.array, Auxiliary | None]


def _permute(rows: mx.array, order: mx.array, inverse: mx.array) -> mx.array:
    """Return the rows in another order. The gradient is a gather too, where MLX's own would be a scatter."""
    permute: Any = mx.custom_function(lambda rows: rows[order])
    permute.vjp(lambda _rows, grad, _permuted: grad[inverse])
    return permute(rows)


class _Routed(Layer):
    """A layer whose balancing loss needs to know the batch's documents."""

    def prepare(self, context: BatchContext, cache: None) -> Documents | None:
        return Documents.of(context)


class Experts(_Routed):
    """The experts' matrices. The router is not among them, so each call is given its logits."""

    def __init__(self, spec: expert_specs.Experts, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec, self.dtype = spec, dtype
        self.gate_up_proj, self.down_proj = (
            StackedLinear(spec.count, layer.inputs, layer.outputs, dtype, bias=layer.bias)
            for layer in spec.projections()
        )

    def __call__(
        self, x: mx.array, logits: mx.array, scales: mx.array | None, documents: Documents | None
    ) -> Output:
        """Mix the outputs of each token's experts. `scales` has a further factor for each expert."""
        spec, probabilities = self.spec, mx.softmax(logits.astype(mx.float32), -1)
        chosen = mx.stop_gradient(mx.argpartition(-probabilities, spec.top_k - 1)[..., : spec.top_k])
        weights = mx.take_along_axis(probabilities, chosen, -1)
        if spec.normalize:
            weights = weights / weights.sum(-1, keepdims=True)
        if scales is not None:
            weights = weights * scales[chosen]

        order = mx.argsort(chosen.flatten())
        experts, inverse = chosen.flatten()[order], mx.argsort(order)
        rows = _permute(mx.repeat(x.flatten(0, 1).astype(self.dtype), spec.top_k, 0), order, inverse)
        rows = self.down_proj(self._activate(self.gate_up_proj(rows, experts)), experts)
        y = (_permute(rows, inverse, order).reshape(*chosen.shape, -1) * weights[..., None]).sum(-2)
        return y, documents and balance(spec, probabilities, chosen, documents, mx.arange)

    def _activate(self, gate_up: mx.array) -> mx.array:
        if isinstance(activation := self.spec.activation, str):
            return gated(activation, *mx.split(gate_up, 2, -1))
        (alpha, limit), (gate, up) = activation, unstack(mx.unflatten(gate_up, -1, (-1, 2)), 2)
        gate = mx.minimum(gate, limit)
        return (mx.clip(up, -limit, limit) + 1) * gate * mx.sigmoid(alpha * gate)


class MixtureOfExperts(_Routed):
    """A feed-forward layer of a router, its experts, and perhaps an expert that every token uses."""

    def __init__(self, spec: expert_specs.MixtureOfExperts, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec = spec
        self[spec.router_name] = build_linear(spec.router(), dtype)
        self.experts = Experts(spec.experts, dtype)
        if spec.shared:
            self.shared_expert = MLP(spec.shared, dtype)
            self.shared_expert_gate = build_linear(spec.shared_gate(), dtype)

    def __call__(self, x: mx.array, documents: Documents | None, cache: None) -> Output:
        y, auxiliary = self.experts(x, self[self.spec.router_name](x), None, documents)
        if self.spec.shared:
            y = y + self.shared_expert(x, None, None)[0] * mx.sigmoid(self.shared_expert_gate(x))
        return y, auxiliary


class ScaledRouter(nn.Module):
    """A router that norms and scales its input. It returns the logits, and a factor for each expert."""

    def __init__(self, spec: expert_specs.ScaledRouter, dtype: mx.Dtype) -> None:
        super().__init__()
        self.norm, self.proj = RMSNorm(spec.norm()), build_linear(spec.projection(), dtype)
        self.scale, self.per_expert_scale = mx.ones(spec.width), mx.ones(spec.count)

    def __call__(self, x: mx.array) -> tuple[mx.array, mx.array]:
        return self.proj(self.norm(x) * (self.scale * x.shape[-1] ** -0.5)), self.per_expert_scale
