"""The feed-forward layer of a transformer."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.kernels import decoder
from unified_trainer.models import specs
from unified_trainer.models.forward import add_layers
from unified_trainer_jax.kernels.decoder import kernels_for
from unified_trainer_jax.layers.base import Layer, Linear, Rngs, build_linear


class MLP(Layer):
    gate_proj: Linear

    def __init__(self, spec: specs.MLP, dtype: DTypeLike) -> None:
        self.spec = spec
        add_layers(self, partial(build_linear, dtype=dtype), *spec.projections())

    def __call__(self, x: Array, inputs: object, cache: None, rngs: Rngs) -> tuple[Array, None]:
        up, down = getattr(self, self.spec.up_name), getattr(self, self.spec.down_name)
        if not self.spec.gated:
            return down(nnx.gelu(up(x, rngs), approximate=True), rngs), None
        factors = jnp.split(up(x, rngs), 2, -1) if self.spec.fused else (self.gate_proj(x, rngs), up(x, rngs))
        return down(gated(self.spec.activation, *factors), rngs), None


def gated(activation: specs.Activation, gate: Array, up: Array) -> Array:
    if gate.dtype == up.dtype and (kernels := kernels_for(gate.shape, gate.dtype)):
        return kernels.apply(decoder.Gate(activation), gate, up)[0]
    return (nnx.silu(gate) if activation == "silu" else nnx.gelu(gate, approximate=True)) * up
