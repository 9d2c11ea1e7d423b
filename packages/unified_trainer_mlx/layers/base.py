"""The base class of a block's layers, and the plain modules that they are made of."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.kernels import decoder
from unified_trainer.kernels.operators import Kernels
from unified_trainer.models import specs
from unified_trainer.models.adapter import LayerAdapter, row_lengths
from unified_trainer.models.forward import BatchContext
from unified_trainer_mlx.frozen import frozen_product, upcast
from unified_trainer_mlx.packed import matrix_of


class Layer(nn.Module):
    """A mixer or a feed-forward layer, as `models.forward` describes them."""

    def prepare(self, context: BatchContext, cache: Any) -> Any:
        return None

    def new_cache(self) -> Any:
        return None


class Fusable:
    """A module that runs kernels in the place of its formulas, if the model gives it some."""

    kernels: Kernels | None = None


class Dropout(nn.Module):
    """Dropout that can be given its key, since `mx.checkpoint` would draw other masks in its second pass."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @property
    def is_active(self) -> bool:
        return bool(self.rate) and self.training

    def __call__(self, x: mx.array) -> mx.array:
        if not self.is_active:
            return x
        return x * mx.random.bernoulli(1 - self.rate, x.shape, key=self._next_key()) / (1 - self.rate)

    def set_key(self, key: mx.array | None) -> None:
        vars(self)["key"] = key  # An attribute would count as a parameter.

    def _next_key(self) -> mx.array | None:
        if (key := vars(self).get("key")) is not None:
            key, following = mx.random.split(key)
            self.set_key(following)
        return key


class Linear(nn.Linear):
    """A linear layer that computes in `dtype`, however its weights are kept, and can take a LoRA adapter."""

    is_frozen = False
    multiply: Callable[[mx.array], mx.array] | None = None
    """In a decoder's snapshot, the product with a faster copy of the matrix."""
    fixed_gain: mx.array | None = None
    """In a decoder's snapshot, DoRA's `gain`."""

    def __init__(self, inputs: int, outputs: int, dtype: mx.Dtype, *, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.dtype = dtype

    def add_adapter(self, lora: LayerAdapter) -> None:
        outputs, inputs = self.weight.shape
        self.scale, self.lora_dropout = lora.scale, Dropout(lora.dropout)
        self.lora_A = Linear(inputs, lora.rank, self.dtype)
        self.lora_B = Linear(lora.rank, outputs, self.dtype)
        if lora.is_dora:
            self.lora_magnitude_vector = mx.ones(outputs)

    def __call__(self, x: mx.array) -> mx.array:
        x = x.astype(self.dtype)
        if self.multiply:
            y = self.multiply(x)
        else:
            y = frozen_product(x, matrix_of(self)) if self.is_frozen else x @ self.weight.astype(self.dtype).T
        if "lora_A" in self:
            dropped = self.lora_dropout(x)
            change = self.lora_B(self.lora_A(dropped) * self.scale)
            if "lora_magnitude_vector" in self:  # As in PEFT, all that DoRA changes sees the dropped input.
                base = y if dropped is x else frozen_product(dropped, matrix_of(self))
                change = change + ((base + change) * (self.gain(y) - 1)).astype(y.dtype)
            y = y + change
        return y + self.bias.astype(self.dtype) if "bias" in self else y

    def gain(self, earlier: mx.array) -> mx.array:
        """Return DoRA's factor on each output. The lengths that it divides by count as constants."""
        if self.fixed_gain is not None:
            return self.fixed_gain
        down, up = mx.stop_gradient(self.lora_A.weight * self.scale), mx.stop_gradient(self.lora_B.weight)
        matrix = upcast(matrix_of(self), mx.stop_gradient(earlier).astype(mx.float32))
        return self.lora_magnitude_vector / row_lengths(matrix.square().sum(1), matrix @ down.T, down, up)


class RMSNorm(nn.Module):
    def __init__(self, spec: specs.Norm) -> None:
        super().__init__()
        self.eps, self.adds_one = spec.eps, spec.kind == "rms_plus_one"
        if spec.parameters():
            self.weight = mx.ones(spec.width)

    def __call__(self, x: mx.array) -> mx.array:
        weight = self.weight + 1 if self.adds_one else self.get("weight")
        return mx.fast.rms_norm(x.astype(mx.float32), weight, self.eps)


class LayerNorm(nn.LayerNorm, Fusable):
    def __call__(self, x: mx.array) -> mx.array:
        if self.kernels is None:
            return super().__call__(x)
        inputs = self.kernels.as_type(mx.float32, x, self.weight, self.bias)
        return self.kernels.apply(decoder.Norm(self.eps), *inputs)[0]


def build_linear(spec: specs.Linear, dtype: mx.Dtype) -> nn.Module:
    return Linear(spec.inputs, spec.outputs, dtype, bias=spec.bias)


def build_norm(spec: specs.Norm, dtype: mx.Dtype) -> nn.Module:
    return LayerNorm(spec.width, spec.eps) if spec.kind == "layer" else RMSNorm(spec)


def build_embedding(spec: specs.Embedding, dtype: mx.Dtype) -> nn.Module:
    return nn.Embedding(spec.count, spec.width)


def position_ids(context: BatchContext) -> mx.array:
    if context.position_ids is not None:
        return context.position_ids
    return mx.arange(context.length)[None]
