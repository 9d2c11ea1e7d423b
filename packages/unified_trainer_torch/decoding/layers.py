"""Forward passes that stand in for a model's own while it decodes, so that training's stay as they are.

They keep nothing for a backward pass, and on a CPU or CUDA they multiply by each matrix as it is stored.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer_torch.device import compute_dtype
from unified_trainer_torch.frozen import FrozenLinear, FrozenStackedLinear
from unified_trainer_torch.frozen_matrix import FrozenMatrix, frozen_product
from unified_trainer_torch.grouped import Groups, StackedLinear, grouped_linear
from unified_trainer_torch.kernels import narrow_product
from unified_trainer_torch.kernels.generation import (
    MULTIPLE,
    StoredProduct,
    can_multiply,
    few_norms,
    generation_kernels,
)
from unified_trainer_torch.kernels.native import Library
from unified_trainer_torch.layers.elementwise import RMSNorm
from unified_trainer_torch.token_rows import matrix_of, with_trained_logits

_MOST_TOKENS = 256
"""The most tokens for each matrix that go to the kernel. For more, it pays to widen the matrix first."""
_MOST_HALF_TOKENS = 32
"""That limit in half precision, for which a CPU may have faster arithmetic than the kernel's fp32."""
_MOST_NORMED = 1 << 16
"""The most elements that one thread norms faster than several."""


class _Product:
    """The product with one matrix, and with the two factors of its adapter if it has one."""

    def __init__(self, kernels: Library | None, matrix: FrozenMatrix, *factors: Tensor) -> None:
        self._matrix, self._factors = matrix, factors
        self._kernel = (
            StoredProduct(kernels, *matrix, *factors) if kernels and can_multiply(*matrix) else None
        )
        self._columns = matrix.stored.shape[:-2].numel() * matrix.columns
        """The columns of all matrices of a stack, together."""

    def __call__(self, x: Tensor, groups: Groups | None = None) -> Tensor:
        if self._kernel:
            tokens, ends = x.numel() / self._columns, groups.ends if groups else None
            if torch.is_autocast_enabled("cpu"):
                if tokens <= _MOST_HALF_TOKENS:
                    dtype = compute_dtype(x)
                    return self._kernel(x.to(dtype).float(), ends).to(dtype)
            elif tokens <= _MOST_TOKENS:
                return self._kernel(x.float(), ends)
        if groups:
            return grouped_linear(x, groups, self._matrix.stored, None, self._matrix.packing)
        y = self._of_rows(x.reshape(-1, x.shape[-1]))
        return y.view(*x.shape[:-1], y.shape[-1])

    def _of_rows(self, x: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        if not narrow_product.takes(len(x), dtype, *self._matrix):
            return frozen_product(x, self._matrix, *self._factors)
        x = x.to(dtype)
        y = narrow_product.multiply(x, *self._matrix)
        if self._factors:
            down, up = (factor.to(dtype) for factor in self._factors)
            y.addmm_(x @ down.T, up.T)
        return y


class _Linear:
    """The forward pass of a linear layer. What follows from its weights is prepared at the first call."""

    def __init__(self, kernels: Library | None, layer: Any) -> None:
        self._kernels, self._layer = kernels, layer
        self._tensors = layer._buffers if "weight" in layer._buffers else layer._parameters
        self._stored: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        if self._stored is not self._tensors["weight"]:  # FSDP2 has it whole only within a forward pass.
            self._prepare(self._layer)
        y = self._product(input)
        if self._gain is not None:
            y.mul_(self._gain)
        return y if self._bias is None else y.add_(self._bias)

    def _prepare(self, layer: Any) -> None:
        self._stored, self._bias, is_frozen = (
            self._tensors["weight"],
            layer.bias,
            isinstance(layer, FrozenLinear),
        )
        matrix = layer.oriented if is_frozen else FrozenMatrix(layer.weight)
        factors = (
            (layer.lora_A.weight * layer.scale, layer.lora_B.weight) if is_frozen and layer.scale else ()
        )
        self._product = _Product(self._kernels, matrix, *factors)
        self._gain = layer.gain(matrix) if is_frozen and layer.is_dora else None


def _stacked(kernels: Library, layer: Any, x: Tensor, groups: Groups) -> Tensor:
    y = _Product(kernels, matrix_of(layer))(x, groups)
    if scale := getattr(layer, "scale", None):
        y.add_(layer.lora_B(layer.lora_A(x, groups), groups), alpha=scale)
    return y if layer.bias is None else y.add_(F.embedding(groups.experts, layer.bias))


def _norm(kernels: Library, layer: RMSNorm, weight: Tensor, x: Tensor) -> Tensor:
    if x.numel() > _MOST_NORMED:
        return RMSNorm.forward(layer, x)
    return few_norms(kernels, x, weight, layer.adds_one, layer.eps)


def _stand_in(kernels: Library | None, layer: Any) -> Callable[..., Tensor] | None:
    kind = type(layer)
    if "forward" in vars(layer):
        return None
    if kind is nn.Dropout:
        return lambda input: input
    if kind is FrozenLinear or (kernels and kind is nn.Linear and "weight" in layer._parameters):
        return _Linear(kernels, layer)
    if kernels and kind in (StackedLinear, FrozenStackedLinear):
        return partial(_stacked, kernels, layer)
    if kernels and kind is RMSNorm and layer.weight is not None and not len(layer.weight) % MULTIPLE:
        return partial(_norm, kernels, layer, layer.weight)
    return None


class DecodingLayers:
    """The forward passes for one model. They serve until its weights change."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._kernels, self._modules = generation_kernels(device), list(model.modules())
        forwards = ((vars(layer), _stand_in(self._kernels, layer)) for layer in self._modules)
        self._forwards = [(attributes, forward) for attributes, forward in forwards if forward]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the layers these forward passes and the mode of evaluation, and afterwards their own again."""
        training = [vars(layer) for layer in self._modules if layer.training]
        try:
            for attributes in training:
                attributes["training"] = False
            for attributes, forward in self._forwards:
                attributes["forward"] = forward
            yield
        finally:
            for attributes in training:
                attributes["training"] = True
            for attributes, _ in self._forwards:
                attributes.pop("forward", None)

    def project(self, x: Tensor, embedding: Any) -> Tensor:
        """Multiply by the head's matrix as it is stored. It stands in for `frozen.project`."""
        logits = _Product(self._kernels, matrix_of(embedding))(x)
        return with_trained_logits(embedding, (x,), logits) if hasattr(embedding, "token_rows") else logits
