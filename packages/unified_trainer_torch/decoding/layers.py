"""Forward passes that stand in for a model's own while it decodes, so that training's stay as they are.

They keep nothing for a backward pass, and on a CPU they multiply by each matrix as it is stored.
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
from unified_trainer_torch.frozen_matrix import FrozenMatrix
from unified_trainer_torch.grouped import Groups, StackedLinear, grouped_linear
from unified_trainer_torch.kernels.generation import can_multiply, generation_kernels, stored_product
from unified_trainer_torch.token_rows import matrix_of, with_trained_logits

_MOST_TOKENS = 256
"""Up to so many for each matrix, the kernel is faster than widening or rearranging the matrix first."""
_MOST_HALF_TOKENS = 32
"""The same in half precision, for which a CPU may have faster arithmetic than the kernel's fp32."""


class DecodingLayers:
    """The forward passes for one model. They serve until its weights change."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._kernels = generation_kernels(device)
        self._gains: dict[nn.Module, Tensor] = {}
        self._modules = list(model.modules())
        forwards: dict[type, Callable[..., Tensor]] = {FrozenLinear: self._frozen_linear}
        if self._kernels:
            forwards |= {nn.Linear: self._linear}
            forwards |= {StackedLinear: self._stacked, FrozenStackedLinear: self._stacked}
        self._forwards = [
            (vars(layer), partial(forwards[type(layer)], layer))
            for layer in self._modules
            if type(layer) in forwards and "forward" not in vars(layer)
        ]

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
        """Do as `frozen.project`."""
        logits = self._product(x, matrix_of(embedding))
        return with_trained_logits(embedding, (x,), logits) if hasattr(embedding, "token_rows") else logits

    def _product(self, x: Tensor, matrix: FrozenMatrix, groups: Groups | None = None) -> Tensor:
        dtype = compute_dtype(x)
        most = _MOST_TOKENS if dtype == torch.float32 else _MOST_HALF_TOKENS
        ends, count = (groups.ends, len(groups.ends)) if groups else (None, 1)
        if self._kernels and x.numel() <= most * count * x.shape[-1] and can_multiply(*matrix):
            if x.dtype == dtype == torch.float32:
                return stored_product(self._kernels, x, *matrix, ends)
            return stored_product(self._kernels, x.to(dtype).float(), *matrix, ends).to(dtype)
        if groups:
            return grouped_linear(x, groups, matrix.stored, None, matrix.packing)
        y = matrix.times(x.reshape(-1, x.shape[-1]).to(dtype))
        return y.view(*x.shape[:-1], y.shape[-1])

    def _linear(self, layer: nn.Linear, input: Tensor) -> Tensor:
        y, bias = self._product(input, FrozenMatrix(layer.weight)), layer.bias
        return y if bias is None else y.add_(bias)

    def _frozen_linear(self, layer: FrozenLinear, input: Tensor) -> Tensor:
        matrix = layer.oriented
        y = self._product(input, matrix)
        if layer.scale:
            y.add_(F.linear(F.linear(input, layer.lora_A.weight), layer.lora_B.weight), alpha=layer.scale)
        if layer.is_dora:
            if layer not in self._gains:  # It takes a pass over the whole matrix.
                self._gains[layer] = layer.gain(matrix)
            y.mul_(self._gains[layer])
        return y if (bias := layer.bias) is None else y.add_(bias)

    def _stacked(self, layer: Any, x: Tensor, groups: Groups) -> Tensor:
        y = self._product(x, matrix_of(layer), groups)
        if scale := getattr(layer, "scale", None):
            y.add_(layer.lora_B(layer.lora_A(x, groups), groups), alpha=scale)
        return y if layer.bias is None else y.add_(F.embedding(groups.experts, layer.bias))
