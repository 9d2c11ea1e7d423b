"""Layers whose matrices are frozen in low precision, with LoRA adapters on some.

A matrix is upcast for each product, forward and backward, so no fp32 copy of the base outlives a layer.
"""

import mmap
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from unified_trainer.models.adapter import AdapterPlan, LayerAdapter, row_lengths
from unified_trainer_torch.bare_adapters import adapt_parameter
from unified_trainer_torch.cpu_matmul import matmul
from unified_trainer_torch.device import compute_dtype
from unified_trainer_torch.grouped import Groups, StackedLinear, grouped_linear
from unified_trainer_torch.token_rows import add_token_rows, with_trained_logits

CPU_UPCAST_ELEMENTS = 1 << 20
"""Small enough to stay in the cache."""
GPU_UPCAST_ELEMENTS = 1 << 26


def recomputable(result: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Mark a result as quick to compute again from tensors that the backward pass keeps anyway.

    An adapter that takes it as its input then does not keep it.
    """
    if result.requires_grad:
        vars(result)["recompute"] = function, [source.detach() for source in sources]
    return result


def frozen_product(x: Tensor, matrix: Tensor, *factors: Tensor, recompute: Any = None) -> Tensor:
    """Return `x @ matrix.T`, for [tokens, in] and [out, in]. Two factors A and B add `x @ A.T @ B.T`."""
    dtype = compute_dtype(x)
    down, up = [factor.to(dtype) for factor in factors] or (None, None)
    return _FrozenProduct.apply(x.to(dtype), matrix, down, up, recompute)


class _FrozenProduct(torch.autograd.Function):
    """The product, to which the adapter's part is added in place to save a pass over the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, down: Any, up: Any, recompute: Any) -> Tensor:
        y = _product(x, matrix, False)
        if down is None:
            ctx.save_for_backward(matrix)
            return y
        ctx.recompute, sources = recompute or (None, [x])
        low = x @ down.T
        ctx.save_for_backward(matrix, low, down, up, *sources)
        return y.addmm_(low, up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, *adapter = ctx.saved_tensors
        grad_x = _product(grad, matrix, True) if ctx.needs_input_grad[0] else None
        if not adapter:
            return grad_x, None, None, None, None
        low, down, up, *sources = adapter
        x = ctx.recompute(*sources).flatten(0, -2).to(grad.dtype) if ctx.recompute else sources[0]
        grad_low = grad @ up
        grad_x = None if grad_x is None else grad_x.addmm_(grad_low, down)
        return grad_x, None, grad_low.T @ x, (low.T @ grad).T, None


def _product(x: Tensor, matrix: Tensor, backward: bool) -> Tensor:
    """Return `x @ matrix.T` in the dtype of `x`, or `x @ matrix` for the backward pass."""
    if torch.compiler.is_compiling() and matrix.dtype != x.dtype:
        return _opaque_product(x, matrix, backward)
    if backward:
        parts = (matmul(x[:, columns], rows) for columns, rows in _upcast_rows(matrix, x.dtype))
        return reduce(Tensor.add_, parts)
    if _fits(matrix, x.dtype):
        return matmul(x, matrix.to(x.dtype).T)
    y = _empty_result(x, len(matrix))
    for columns, rows in _upcast_rows(matrix, x.dtype):
        y[:, columns] = matmul(x, rows.T)
    return y


@torch.library.custom_op("unified_trainer::frozen_product", mutates_args=())
def _opaque_product(x: Tensor, matrix: Tensor, backward: bool) -> Tensor:
    """Hide the cast from `torch.compile`, which would merge those of both passes and keep the result."""
    return _product(x, matrix, backward)


_opaque_product.register_fake(
    lambda x, matrix, backward: x.new_empty(x.shape[0], matrix.shape[1 if backward else 0])
)


def _empty_result(x: Tensor, width: int) -> Tensor:
    """Allocate a result. A CPU's large ones stay out of the heap, where each would leave a hole."""
    size = len(x) * width * x.itemsize
    if not x.is_cpu or size < 1 << 23:
        return x.new_empty(len(x), width)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=x.dtype).view(-1, width).detach()


def _upcast_elements(matrix: Tensor) -> int:
    return CPU_UPCAST_ELEMENTS if matrix.is_cpu else GPU_UPCAST_ELEMENTS


def _fits(matrix: Tensor, dtype: torch.dtype) -> bool:
    return matrix.dtype == dtype or matrix.numel() <= _upcast_elements(matrix)


def _upcast_rows(matrix: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yield the matrix in `dtype`, some rows at a time, each over those before."""
    if _fits(matrix, dtype):
        yield slice(None), matrix.to(dtype)
        return
    count = max(256, _upcast_elements(matrix) // matrix.shape[1] // 256 * 256)
    buffer = torch.empty_like(matrix[:count], dtype=dtype)
    for start in range(0, len(matrix), count):
        yield slice(start, start + count), buffer[: len(matrix) - start].copy_(matrix[start : start + count])


class FrozenLayer(nn.Module):
    """A layer whose state dict has the stored matrix as `weight`, while the attribute gives it in fp32."""

    def __init__(self, stored: Tensor) -> None:
        super().__init__()
        self._buffers["weight"] = stored

    @property
    def stored(self) -> Tensor:
        stored = self._buffers.get("weight", self._parameters.get("weight"))
        assert stored is not None
        return stored

    @property
    def weight(self) -> Tensor:
        stored = self.stored
        return stored if hasattr(stored, "placements") else stored.float()  # FSDP2 looks for its shard here.


class FrozenEmbedding(FrozenLayer):
    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.stored).float()


class FrozenLinear(FrozenLayer):
    def __init__(self, layer: Any, stored: Tensor, lora: LayerAdapter | None) -> None:
        super().__init__(stored)
        self.bias: Tensor | None = layer.bias
        self.is_transposed = not isinstance(layer, nn.Linear)
        self.out_features, self.in_features = shape_of(layer)
        self.scale, self.is_dora = lora and lora.scale, bool(lora and lora.is_dora)
        if lora:
            self.lora_dropout = nn.Dropout(lora.dropout)
            self.lora_A = nn.Linear(self.in_features, lora.rank, bias=False, device=stored.device)
            self.lora_B = nn.Linear(lora.rank, self.out_features, bias=False, device=stored.device)
        if self.is_dora:
            self.lora_magnitude_vector = nn.Parameter(torch.ones(self.out_features, device=stored.device))

    def forward(self, input: Tensor) -> Tensor:
        x, matrix = input.reshape(-1, self.in_features), self.stored.T if self.is_transposed else self.stored
        if not self.scale:
            y = frozen_product(x, matrix)
        elif self.training and self.lora_dropout.p:
            dropped = self.lora_dropout(x)
            low = self.lora_A(dropped) * self.scale
            y = torch.addmm(frozen_product(x, matrix), low, self.lora_B.weight.T)
            if self.is_dora:  # As in PEFT, all that it changes sees the dropped input.
                changed = torch.addmm(frozen_product(dropped, matrix), low, self.lora_B.weight.T)
                y = y + (changed * (self._gain(matrix) - 1)).to(y.dtype)
        else:
            factors = self.lora_A.weight * self.scale, self.lora_B.weight
            y = frozen_product(x, matrix, *factors, recompute=getattr(input, "recompute", None))
            if self.is_dora:
                y = (y * self._gain(matrix)).to(y.dtype)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return y.view(*input.shape[:-1], self.out_features)

    def _gain(self, matrix: Tensor) -> Tensor:
        """Return DoRA's factor on each output. The lengths that it divides by count as constants."""
        with torch.no_grad():
            down, up = self.lora_A.weight.float() * cast(float, self.scale), self.lora_B.weight.float()
            squares = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square()
            lengths = row_lengths(squares, frozen_product(down, matrix).T, down, up)
        return self.lora_magnitude_vector / lengths


class FrozenStackedLinear(FrozenLayer):
    def __init__(self, layer: StackedLinear, stored: Tensor, lora: LayerAdapter | None) -> None:
        super().__init__(stored)
        self.bias, self.scale = layer.bias, lora and lora.scale
        if lora:
            count, outputs, inputs = stored.shape
            self.lora_dropout = nn.Dropout(lora.dropout)
            self.lora_A = StackedLinear(count, inputs, lora.rank, device=stored.device)
            self.lora_B = StackedLinear(count, lora.rank, outputs, device=stored.device)

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        y = grouped_linear(x, groups, self.stored, self.bias)
        if not self.scale:
            return y
        return y + self.lora_B(self.lora_A(self.lora_dropout(x), groups) * self.scale, groups)


def is_linear(layer: nn.Module) -> bool:
    """Return whether this is exactly `nn.Linear` or Transformers' `Conv1D`, whose matrix is [in, out]."""
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"


def shape_of(layer: Any) -> tuple[int, ...]:
    """Return a linear layer's size as [out, in]."""
    return tuple(layer.weight.shape)[:: 1 if isinstance(layer, nn.Linear) else -1]


def castable_layers(model: nn.Module) -> dict[str, Any]:
    """Return the linear layers and embeddings that share their matrix with no other kind of layer."""
    layers: dict[str, Any] = dict(model.named_modules())
    plain = {
        name: layer
        for name, layer in layers.items()
        if is_linear(layer) or type(layer) in (nn.Embedding, StackedLinear)
    }
    others = {
        id(p) for name, layer in layers.items() if name not in plain for p in layer.parameters(recurse=False)
    }
    return {name: layer for name, layer in plain.items() if id(layer.weight) not in others}


def freeze(model: nn.Module, plan: AdapterPlan, dtype: torch.dtype) -> None:
    """Freeze a model in place, and add its adapter. Frozen matrices keep `dtype`, and all else is in fp32."""
    model.requires_grad_(False)
    for name in plan.whole:
        model.get_parameter(name).requires_grad_()
    castable = {
        name: layer for name, layer in castable_layers(model).items() if not layer.weight.requires_grad
    }
    matrices: dict[Tensor, Tensor] = {}  # A tied one stays one.
    for name in dict.fromkeys([*castable, *plan.layers]):
        owner, _, leaf = name.rpartition(".")
        layer: Any = getattr(model.get_submodule(owner), leaf)
        if not (name in castable or is_linear(layer)):
            adapt_parameter(model, plan, name)
            continue
        layer.weight.data = layer.weight.data.to(dtype if name in castable else torch.float32)
        stored = matrices.setdefault(layer.weight, layer.weight.data)
        kind = FrozenLinear if is_linear(layer) else FrozenStackedLinear
        is_embedding = isinstance(layer, nn.Embedding)
        frozen = FrozenEmbedding(stored) if is_embedding else kind(layer, stored, plan.layers.get(name))
        model.set_submodule(name, frozen)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    add_token_rows(model, plan)


def project(x: Tensor, layer: Any) -> Tensor:
    """Multiply by the matrix of a head without a bias, or of an embedding that serves as one."""
    if not isinstance(layer, FrozenLayer):
        return F.linear(x, layer.weight)
    logits = frozen_product(x.flatten(0, -2), layer.stored).unflatten(0, x.shape[:-1])
    return with_trained_logits(layer, (x,), logits) if hasattr(layer, "token_rows") else logits
