"""The base class of a block's layers, and the plain modules that they are made of."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from unified_trainer.kernels import decoder
from unified_trainer.models import specs
from unified_trainer.models.adapter import LayerAdapter, row_lengths
from unified_trainer.models.forward import BatchContext
from unified_trainer.models.packed import PackedFormat
from unified_trainer_jax import device
from unified_trainer_jax.frozen import Matrix, frozen_product
from unified_trainer_jax.kernels.decoder import kernels_for
from unified_trainer_jax.layers.cache import Specs

Rngs = nnx.Rngs | None
"""The keys for dropout. None turns it off."""


class Layer(nnx.Module):
    """A mixer or a feed-forward layer, as `models.forward` describes them. A call also takes `Rngs`."""

    def prepare(self, context: BatchContext, cache: Any) -> Any:
        return None

    def new_cache(self) -> Specs:
        return {}


class Linear(nnx.Linear):
    """A linear layer that can take a LoRA adapter.

    It multiplies plain matrices: for the gradient of a batched product, XLA transposes whole activations.
    """

    is_frozen = is_dora = is_decoding = False
    scale: float | None = None
    format: PackedFormat | None = None
    weight: nnx.Param[Array]
    """The matrix as it is stored, [out, in] or packed, which a frozen layer may have instead of `kernel`."""
    multiply = staticmethod(frozen_product)
    """The product with a frozen matrix. Decoding sets its own."""

    def __init__(self, inputs: int, outputs: int, dtype: Any, *, bias: bool = False) -> None:
        zeros = nnx.initializers.zeros_init()  # The core writes the weights.
        super().__init__(inputs, outputs, use_bias=bias, dtype=dtype, kernel_init=zeros, rngs=nnx.Rngs(0))

    def matrix(self) -> Matrix:
        if hasattr(self, "weight"):
            return Matrix(self.weight[...], self.format)
        return Matrix(self.kernel[...], is_transposed=True)

    def add_adapter(self, lora: LayerAdapter) -> None:
        self.scale, self.lora_dropout = lora.scale, nnx.Dropout(lora.dropout)
        self.lora_A = Linear(self.in_features, lora.rank, self.dtype)
        self.lora_B = Linear(lora.rank, self.out_features, self.dtype)
        if lora.is_dora:
            self.is_dora, self.lora_magnitude_vector = True, nnx.Param(jnp.ones(self.out_features))

    def __call__(self, inputs: Array, rngs: Any = None) -> Array:
        x = inputs.reshape(-1, self.in_features)
        if not self.is_frozen:
            return super().__call__(x).reshape(*inputs.shape[:-1], -1)
        y = self.multiply(x.astype(self.dtype), self.matrix())
        if self.scale:
            dropped = drop(self.lora_dropout, x, rngs)
            change = self.lora_B(self.lora_A(dropped) * self.scale)
            if self.is_dora:  # As in PEFT, all that it changes sees the dropped input.
                base = y if dropped is x else frozen_product(dropped.astype(self.dtype), self.matrix())
                change += ((base + change) * (self.gain(y) - 1)).astype(y.dtype)
            y += change
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        return y.reshape(*inputs.shape[:-1], -1)

    def gain(self, earlier: Array) -> Array:
        """Return DoRA's factor on each output. The lengths that it divides by count as constants.

        A decoder computes it once, and puts it in the place of the magnitudes.
        """
        if self.is_decoding:
            return self.lora_magnitude_vector[...]
        assert self.scale is not None
        factors = self.lora_A.kernel[...].T * self.scale, self.lora_B.kernel[...].T
        down, up = (jax.lax.stop_gradient(factor).astype(jnp.float32) for factor in factors)
        earlier, matrix = jax.lax.stop_gradient((earlier, self.matrix()))
        _, weights = matrix.cast_after(earlier, jnp.float32, device.device_info().kind)
        lengths = row_lengths(jnp.square(weights).sum(1), weights @ down.T, down, up)
        return self.lora_magnitude_vector[...] / jax.lax.stop_gradient(lengths)


class Embedding(nnx.Embed):
    format: PackedFormat | None = None
    weight: nnx.Param[Array]
    """With a format, the rows of bytes that it has in the place of `embedding`."""

    def matrix(self) -> Matrix:
        return Matrix((self.weight if self.format else self.embedding)[...], self.format)


class RMSNorm(nnx.Module):
    """An RMS norm. Flax's own multiplies in another order, which makes a whole step 5% slower on a CPU."""

    def __init__(self, spec: specs.Norm) -> None:
        self.eps, self.adds_one = spec.eps, spec.kind == "rms_plus_one"
        self.weight = nnx.Param(jnp.ones(spec.width)) if spec.parameters() else None

    def __call__(self, x: Array) -> Array:
        x = x.astype(jnp.float32)
        if self.weight is not None and (kernels := kernels_for(x.shape, x.dtype)):
            weight = kernels.cast(self.weight, x.dtype)
            return kernels.apply(decoder.Norm(self.eps), x, weight + 1 if self.adds_one else weight, None)[0]
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps)
        if self.weight is None:
            return x
        return x * (self.weight[...] + 1 if self.adds_one else self.weight[...])


class LayerNorm(nnx.LayerNorm):
    def __init__(self, spec: specs.Norm) -> None:
        # Flax's fast variance, E[x²] - E[x]², loses digits that torch's keeps.
        super().__init__(spec.width, epsilon=spec.eps, use_fast_variance=False, rngs=nnx.Rngs(0))

    def __call__(self, x: Array, *, mask: None = None) -> Array:  # type: ignore[override]
        if kernels := kernels_for(x.shape, jnp.float32):
            return kernels.apply(
                decoder.Norm(self.epsilon), *kernels.as_type(jnp.float32, x, self.scale, self.bias)
            )[0]
        return super().__call__(x)


def drop(dropout: nnx.Dropout, x: Array, rngs: Rngs) -> Array:
    return dropout(x, deterministic=rngs is None, rngs=rngs)


def build_linear(spec: specs.Linear, dtype: DTypeLike) -> Linear:
    return Linear(spec.inputs, spec.outputs, dtype, bias=spec.bias)


def build_norm(spec: specs.Norm, dtype: DTypeLike) -> nnx.Module:
    return LayerNorm(spec) if spec.kind == "layer" else RMSNorm(spec)


def build_embedding(spec: specs.Embedding, dtype: DTypeLike) -> nnx.Module:
    return Embedding(spec.count, spec.width, rngs=nnx.Rngs(0))


def token_indices(context: BatchContext) -> Any:
    """Return each token's index in its row, as constants."""
    return np.arange(context.length, dtype=np.int32)


def position_ids(context: BatchContext) -> Any:
    return token_indices(context)[None] if context.position_ids is None else context.position_ids
