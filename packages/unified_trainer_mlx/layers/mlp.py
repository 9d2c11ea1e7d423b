"""The feed-forward layer of a transformer."""

import math
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models import specs
from unified_trainer.models.forward import add_layers
from unified_trainer_mlx.layers.base import Layer, build_linear


class MLP(Layer):
    def __init__(self, spec: specs.MLP, dtype: mx.Dtype) -> None:
        super().__init__()
        self.spec = spec
        add_layers(self, partial(build_linear, dtype=dtype), *spec.projections())

    def __call__(self, x: mx.array, inputs: object, cache: None) -> tuple[mx.array, None]:
        up, down = self[self.spec.up_name], self[self.spec.down_name]
        if not self.spec.gated:
            return down(_gelu(up(x))), None
        factors = mx.split(up(x), 2, -1) if self.spec.fused else (self.gate_proj(x), up(x))
        return down(gated(self.spec.activation, *factors)), None


def gated(activation: specs.Activation, gate: mx.array, up: mx.array) -> mx.array:
    return (nn.silu(gate) if activation == "silu" else _gelu(gate)) * up


def _gelu(x: mx.array) -> mx.array:
    """Return the GELU's approximation by tanh. MLX 0.32.5's own may keep the shape of an earlier call."""
    bounded = mx.clip(x, -10, 10)  # The result is flat beyond, and the cube would overflow fp16.
    return x * mx.sigmoid(math.sqrt(8 / math.pi) * bounded * (1 + 0.044715 * bounded * bounded))
