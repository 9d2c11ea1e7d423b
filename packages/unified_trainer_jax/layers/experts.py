"""A mixture of experts. Tokens are sorted by expert, so none is dropped and no idle expert is computed."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.models import expert_specs
from unified_trainer.models.balancing import Documents, balance
from unified_trainer.models.forward import Auxiliary, BatchContext
from unified_trainer_jax.grouped import Groups
from unified_trainer_jax.layers.base import Layer, RMSNorm, Rngs, build_linear
from unified_trainer_jax.layers.mlp import MLP, gated
from unified_trainer_jax.layers.stacked import StackedLinear

Output = tuple[Array, Auxiliary | None]


class _Routed(Layer):
    """A layer whose balancing loss needs to know the batch's documents."""

    def prepare(self, context: BatchContext, cache: None) -> Documents | None:
        return Documents.of(context)


class Experts(_Routed):
    """The experts' matrices. The router is not among them, so each call is given its logits."""

    def __init__(self, spec: expert_specs.Experts, dtype: DTypeLike) -> None:
        self.spec, self.dtype = spec, dtype
        self.gate_up_proj, self.down_proj = (
            StackedLinear(spec.count, layer.inputs, layer.outputs, dtype, bias=layer.bias)
            for layer in spec.projections()
        )

    def __call__(
        self, x: Array, logits: Array, scales: Array | None, documents: Documents | None, rngs: Rngs
    ) -> Output:
        """Mix the outputs of each token's experts. `scales` has a further factor for each expert."""
        spec, probabilities = self.spec, jax.nn.softmax(logits.astype(jnp.float32))
        weights, chosen = jax.lax.top_k(probabilities, spec.top_k)
        if spec.normalize:
            weights = weights / weights.sum(-1, keepdims=True)
        if scales is not None:
            weights = weights * scales[chosen]

        order = chosen.ravel().argsort()
        groups = Groups(chosen.ravel()[order], jnp.bincount(chosen.ravel(), length=spec.count))
        inverse = order.argsort()
        rows = _permute(x.reshape(-1, spec.width).astype(self.dtype).repeat(spec.top_k, 0), order, inverse)
        rows = self.down_proj(self._activate(self.gate_up_proj(rows, groups, rngs)), groups, rngs)
        y = (_permute(rows, inverse, order).reshape(*chosen.shape, -1) * weights[..., None]).sum(-2)
        return y, documents and balance(spec, probabilities, chosen, documents, jnp.arange)

    def _activate(self, gate_up: Array) -> Array:
        if isinstance(activation := self.spec.activation, str):
            return gated(activation, *jnp.split(gate_up, 2, -1))
        alpha, limit = activation
        gate, up = jnp.minimum(gate_up[:, ::2], limit), gate_up[:, 1::2].clip(-limit, limit)
        return (up + 1) * gate * nnx.sigmoid(alpha * gate)


@jax.custom_vjp
def _permute(rows: Array, order: Array, inverse: Array) -> Array:
    """Return the rows in another order. The gradient is a gather too, where JAX's own would be a scatter."""
    return rows.at[order].get(mode="promise_in_bounds")


_permute.defvjp(
    lambda rows, order, inverse: (_permute(rows, order, inverse), (inverse, order)),
    lambda orders, grad: (_permute(grad, *orders), None, None),
)


class MixtureOfExperts(_Routed):
    """A feed-forward layer of a router, its experts, and perhaps an expert that every token uses."""

    def __init__(self, spec: expert_specs.MixtureOfExperts, dtype: DTypeLike) -> None:
        self.spec = spec
        setattr(self, spec.router_name, build_linear(spec.router(), dtype))
        self.experts = Experts(spec.experts, dtype)
        if spec.shared:
            self.shared_expert = MLP(spec.shared, dtype)
            self.shared_expert_gate = build_linear(spec.shared_gate(), dtype)

    def __call__(self, x: Array, documents: Documents | None, cache: None, rngs: Rngs) -> Output:
        y, auxiliary = self.experts(x, getattr(self, self.spec.router_name)(x, rngs), None, documents, rngs)
        if self.spec.shared:
            y += self.shared_expert(x, None, None, rngs)[0] * nnx.sigmoid(self.shared_expert_gate(x, rngs))
        return y, auxiliary


class ScaledRouter(nnx.Module):
    """A router that norms and scales its input. It returns the logits, and a factor for each expert."""

    def __init__(self, spec: expert_specs.ScaledRouter, dtype: DTypeLike) -> None:
        self.norm, self.proj = RMSNorm(spec.norm()), build_linear(spec.projection(), dtype)
        self.scale, self.per_expert_scale = nnx.Param(jnp.ones(spec.width)), nnx.Param(jnp.ones(spec.count))

    def __call__(self, x: Array, rngs: Rngs) -> tuple[Array, Array]:
        x = self.norm(x) * (self.scale[...] * x.shape[-1] ** -0.5)
        return self.proj(x, rngs), self.per_expert_scale[...]
