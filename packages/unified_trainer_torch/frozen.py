"""Layers whose matrices are frozen in a narrow type, with LoRA adapters on some.

A matrix is widened for each product, forward and backward, so no wide copy of the base outlives a layer.
"""

import mmap
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from unified_trainer.models.lora import LoraConfig
from unified_trainer_torch.cpu_matmul import matmul

_WIDENED_AT_A_TIME = {True: 1 << 20, False: 1 << 26}
"""Elements, by whether they are on a CPU, whose caches should hold them."""


def computed_in(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32


def recomputable(result: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Marks a result that is quick to compute again from tensors that the backward pass keeps anyway.

    An adapter that takes it then does not keep it.
    """
    if result.requires_grad:
        vars(result)["remake"] = function, [source.detach() for source in sources]
    return result


def frozen_product(x: Tensor, matrix: Tensor, *factors: Tensor, remake: Any = None) -> Tensor:
    """`x @ matrix.T`, for [tokens, in] and [out, in]. Two factors A and B add `x @ A.T @ B.T`."""
    dtype = computed_in(x)
    down, up = [factor.to(dtype) for factor in factors] or (None, None)
    return _FrozenProduct.apply(x.to(dtype), matrix, down, up, remake)


class _FrozenProduct(torch.autograd.Function):
    """The adapter's part is added in place, which saves a pass over the result in each direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, down: Any, up: Any, remake: Any) -> Tensor:
        if _fits(matrix, x.dtype):
            y = matmul(x, matrix.to(x.dtype).T)
        else:
            y = _result_for(x, len(matrix))
            for places, rows in _widened(matrix, x.dtype):
                y[:, places] = matmul(x, rows.T)
        if down is None:
            ctx.save_for_backward(matrix)
            return y
        ctx.remake, sources = remake or (None, [x])
        ctx.save_for_backward(matrix, low := x @ down.T, down, up, *sources)
        return y.addmm_(low, up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (matrix, *adapter), of_x = ctx.saved_tensors, None
        for places, rows in _widened(matrix, grad.dtype) if ctx.needs_input_grad[0] else ():
            part = matmul(grad[:, places], rows)
            of_x = part if of_x is None else of_x.add_(part)
        if not adapter:
            return of_x, None, None, None, None
        low, down, up, *sources = adapter
        x = ctx.remake(*sources).flatten(0, -2).to(grad.dtype) if ctx.remake else sources[0]
        of_low = grad @ up
        of_x = None if of_x is None else of_x.addmm_(of_low, down)
        return of_x, None, of_low.T @ x, (low.T @ grad).T, None


def _result_for(x: Tensor, width: int) -> Tensor:
    """A CPU's large ones, such as logits, stay out of the heap, where each would leave a hole of its own."""
    size = len(x) * width * x.itemsize
    if not x.is_cpu or size < 1 << 23 or torch.compiler.is_compiling():
        return x.new_empty(len(x), width)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=x.dtype).view(-1, width).detach()


def _fits(matrix: Tensor, dtype: torch.dtype) -> bool:
    return matrix.dtype == dtype or matrix.numel() <= _WIDENED_AT_A_TIME[matrix.is_cpu]


def _widened(matrix: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, each in the place of those before."""
    if _fits(matrix, dtype):
        yield slice(None), matrix.to(dtype)
        return
    count = max(256, _WIDENED_AT_A_TIME[matrix.is_cpu] // matrix.shape[1] // 256 * 256)
    room = torch.empty_like(matrix[:count], dtype=dtype)
    for start in range(0, len(matrix), count):
        yield slice(start, start + count), room[: len(matrix) - start].copy_(matrix[start : start + count])


class FrozenLayer(nn.Module):
    """The state dict has the narrow matrix as `weight`. Code that reads the attribute gets it in fp32."""

    def __init__(self, stored: Tensor) -> None:
        super().__init__()
        self._buffers["weight"] = stored

    @property
    def stored(self) -> Tensor:
        stored = self._buffers.get("weight", self._parameters.get("weight"))
        assert stored is not None
        return stored

    def keep_as_parameter(self) -> None:
        """FSDP2 shards no buffer."""
        self._parameters["weight"] = nn.Parameter(self.stored, requires_grad=False)
        del self._buffers["weight"]

    @property
    def weight(self) -> Tensor:
        return self.stored.float()


class FrozenEmbedding(FrozenLayer):
    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.stored).float()


class FrozenLinear(FrozenLayer):
    def __init__(self, layer: Any, stored: Tensor, lora: LoraConfig | None) -> None:
        super().__init__(stored)
        self.bias: Tensor | None = layer.bias
        self.is_turned = not isinstance(layer, nn.Linear)
        self.out_features, self.in_features = shape_of(layer)
        self.scale = lora and lora.scale
        if lora:
            self.lora_dropout = nn.Dropout(lora.dropout)
            self.lora_A = nn.Linear(self.in_features, lora.rank, bias=False, device=stored.device)
            self.lora_B = nn.Linear(lora.rank, self.out_features, bias=False, device=stored.device)

    def forward(self, input: Tensor) -> Tensor:
        x, matrix = input.reshape(-1, self.in_features), self.stored.T if self.is_turned else self.stored
        if not self.scale:
            y = frozen_product(x, matrix)
        elif self.training and self.lora_dropout.p:
            low = self.lora_A(self.lora_dropout(x)) * self.scale
            y = torch.addmm(frozen_product(x, matrix), low, self.lora_B.weight.T)
        else:
            factors = self.lora_A.weight * self.scale, self.lora_B.weight
            y = frozen_product(x, matrix, *factors, remake=getattr(input, "remake", None))
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return y.view(*input.shape[:-1], self.out_features)


def is_linear(layer: nn.Module) -> bool:
    """Transformers' `Conv1D` is one too, with its matrix as [in, out]. A subclass may compute anything."""
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"


def shape_of(layer: Any) -> tuple[int, ...]:
    """[out, in]"""
    return tuple(layer.weight.shape)[:: 1 if isinstance(layer, nn.Linear) else -1]


def narrow_layers(model: nn.Module) -> dict[str, Any]:
    """The linear layers and embeddings that share their matrix with no other kind of layer."""
    layers: dict[str, Any] = dict(model.named_modules())
    plain = {name: one for name, one in layers.items() if is_linear(one) or type(one) is nn.Embedding}
    wide = {id(p) for name, one in layers.items() if name not in plain for p in one.parameters(recurse=False)}
    return {name: one for name, one in plain.items() if id(one.weight) not in wide}


def freeze(model: nn.Module, lora: LoraConfig, adapted: Collection[str], dtype: torch.dtype) -> None:
    """In place. Linear layers and embeddings keep their matrices in `dtype`, and all else is in fp32."""
    model.requires_grad_(False)
    narrow = narrow_layers(model)
    matrices: dict[Tensor, Tensor] = {}  # A tied one stays one.
    for name in dict.fromkeys([*narrow, *adapted]):
        layer: Any = model.get_submodule(name)
        layer.weight.data = layer.weight.data.to(dtype if name in narrow else torch.float32)
        stored = matrices.setdefault(layer.weight, layer.weight.data)
        adapter = lora if name in adapted else None
        new = FrozenLinear(layer, stored, adapter) if is_linear(layer) else FrozenEmbedding(stored)
        model.set_submodule(name, new)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()


def project(x: Tensor, layer: Any) -> Tensor:
    """By the matrix of a head without a bias, or of an embedding that serves as one."""
    if not isinstance(layer, FrozenLayer):
        return F.linear(x, layer.weight)
    return frozen_product(x.flatten(0, -2), layer.stored).unflatten(0, x.shape[:-1])
