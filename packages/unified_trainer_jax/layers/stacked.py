"""The linear layers of all experts, as one module."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from unified_trainer.models.adapter import LayerAdapter
from unified_trainer.models.packed import PackedFormat
from unified_trainer_jax.frozen import Matrix
from unified_trainer_jax.grouped import Groups, decoding_grouped_product, grouped_product


class StackedLinear(nnx.Module):
    """A linear layer for each expert, with the matrices as [experts, out, in]. It can take a LoRA adapter."""

    is_frozen = is_decoding = False
    scale: float | None = None
    format: PackedFormat | None = None

    def __init__(self, count: int, inputs: int, outputs: int, dtype: Any, *, bias: bool = False) -> None:
        self.dtype = dtype
        self.weight = nnx.Param(jnp.zeros((count, outputs, inputs)))
        self.bias = nnx.Param(jnp.zeros((count, outputs))) if bias else None

    def add_adapter(self, lora: LayerAdapter) -> None:
        count, outputs, inputs = lora.shape
        self.scale, self.lora_dropout = lora.scale, nnx.Dropout(lora.dropout)
        self.lora_A = StackedLinear(count, inputs, lora.rank, self.dtype)
        self.lora_B = StackedLinear(count, lora.rank, outputs, self.dtype)

    def __call__(self, x: Array, groups: Groups, rngs: Any = None) -> Array:
        x, matrices = x.astype(self.dtype), Matrix(self.weight[...], self.format)
        if self.is_decoding:
            y = decoding_grouped_product(x, matrices, groups.sizes)
        else:
            y = grouped_product(not self.is_frozen, x, matrices, groups.sizes)
        if self.scale:
            dropped = self.lora_dropout(x, deterministic=rngs is None, rngs=rngs)
            y += self.lora_B(self.lora_A(dropped, groups) * self.scale, groups)
        return y if self.bias is None else y + self.bias[...][groups.experts].astype(y.dtype)
