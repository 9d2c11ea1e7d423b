"""The linear layers of all experts, as one module."""

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.models.adapter import LayerAdapter
from unified_trainer_mlx.grouped import frozen_grouped_product, grouped_product
from unified_trainer_mlx.layers.base import Dropout
from unified_trainer_mlx.packed import matrix_of


class StackedLinear(nn.Module):
    """A linear layer for each expert, with the matrices as [experts, out, in]. It can take a LoRA adapter."""

    is_frozen = False

    def __init__(self, count: int, inputs: int, outputs: int, dtype: mx.Dtype, *, bias: bool = False) -> None:
        super().__init__()
        self.dtype, self.weight = dtype, mx.zeros((count, outputs, inputs))
        if bias:
            self.bias = mx.zeros((count, outputs))

    def add_adapter(self, lora: LayerAdapter) -> None:
        count, outputs, inputs = self.weight.shape
        self.scale, self.lora_dropout = lora.scale, Dropout(lora.dropout)
        self.lora_A = StackedLinear(count, inputs, lora.rank, self.dtype)
        self.lora_B = StackedLinear(count, lora.rank, outputs, self.dtype)

    def __call__(self, x: mx.array, experts: mx.array) -> mx.array:
        """Multiply each row of [rows, in] by the matrix of its expert. `experts` is in ascending order."""
        x = x.astype(self.dtype)
        if self.is_frozen:
            y = frozen_grouped_product(x, matrix_of(self), experts)
        else:
            y = grouped_product(x, self.weight, experts)
        if "lora_A" in self:
            y = y + self.lora_B(self.lora_A(self.lora_dropout(x), experts) * self.scale, experts)
        return y + self.bias[experts].astype(self.dtype) if "bias" in self else y
