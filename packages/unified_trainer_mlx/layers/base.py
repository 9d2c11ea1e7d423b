"""The base class of a block's layers, and the plain modules that they are made of."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models import specs
from unified_trainer.models.chunks import scan_by_loop
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.lora import LoraConfig
from unified_trainer_mlx.frozen import frozen_product


def unstack(x: mx.array, axis: int = 0) -> list[mx.array]:
    """Split along an axis. The gradient is one concatenation: that of each index would be as large as `x`."""
    return [part.squeeze(axis) for part in mx.split(x, x.shape[axis], axis)]


SCAN = scan_by_loop(mx.stack, unstack)


class Layer(nn.Module):
    """A mixer or a feed-forward layer, as `models.forward` describes them."""

    def prepare(self, context: BatchContext, cache: Any) -> Any:
        return None

    def new_cache(self) -> Any:
        return None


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

    def __init__(self, inputs: int, outputs: int, dtype: mx.Dtype, *, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.dtype = dtype

    def add_adapter(self, lora: LoraConfig) -> None:
        outputs, inputs = self.weight.shape
        self.scale, self.lora_dropout = lora.scale, Dropout(lora.dropout)
        self.lora_A = Linear(inputs, lora.rank, self.dtype)
        self.lora_B = Linear(lora.rank, outputs, self.dtype)

    def __call__(self, x: mx.array) -> mx.array:
        x = x.astype(self.dtype)
        y = frozen_product(x, self.weight) if self.is_frozen else x @ self.weight.astype(self.dtype).T
        if "lora_A" in self:
            y = y + self.lora_B(self.lora_A(self.lora_dropout(x)) * self.scale)
        return y + self.bias.astype(self.dtype) if "bias" in self else y


class RMSNorm(nn.Module):
    def __init__(self, spec: specs.Norm) -> None:
        super().__init__()
        self.eps, self.adds_one = spec.eps, spec.kind == "rms_plus_one"
        if spec.parameters():
            self.weight = mx.ones(spec.width)

    def __call__(self, x: mx.array) -> mx.array:
        weight = self.weight + 1 if self.adds_one else self.get("weight")
        return mx.fast.rms_norm(x.astype(mx.float32), weight, self.eps)


def build_linear(spec: specs.Linear, dtype: mx.Dtype) -> nn.Module:
    return Linear(spec.inputs, spec.outputs, dtype, bias=spec.bias)


def build_norm(spec: specs.Norm, dtype: mx.Dtype) -> nn.Module:
    return nn.LayerNorm(spec.width, spec.eps) if spec.kind == "layer" else RMSNorm(spec)


def build_embedding(spec: specs.Embedding, dtype: mx.Dtype) -> nn.Module:
    return nn.Embedding(spec.count, spec.width)


def position_ids(context: BatchContext) -> mx.array:
    if context.position_ids is not None:
        return context.position_ids
    return mx.arange(context.past, context.past + context.length)[None]
