"""Layers whose matrices are frozen, in low precision or packed, with LoRA adapters on some."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.models.adapter import AdapterPlan, LayerAdapter, row_lengths
from unified_trainer.models.packed import PackedFormat
from unified_trainer_torch.bare_adapters import adapt_parameter
from unified_trainer_torch.frozen_matrix import FrozenMatrix, frozen_product
from unified_trainer_torch.grouped import Groups, StackedLinear, grouped_linear
from unified_trainer_torch.kernels.unpack_paths import packing_of
from unified_trainer_torch.token_rows import add_token_rows, with_trained_logits


class FrozenLayer(nn.Module):
    """A layer whose state dict has the stored matrix as `weight`, while the attribute gives it in fp32."""

    def __init__(self, matrix: FrozenMatrix) -> None:
        super().__init__()
        self._buffers["weight"], self.packing = matrix

    @property
    def stored(self) -> Tensor:
        stored = self._buffers.get("weight", self._parameters.get("weight"))
        assert stored is not None
        return stored

    @property
    def matrix(self) -> FrozenMatrix:
        return FrozenMatrix(self.stored, self.packing)

    @property
    def weight(self) -> Tensor:
        is_shard = hasattr(self.stored, "placements")  # FSDP2 looks for its shard here.
        return self.stored if is_shard else self.matrix.decoded()


class FrozenEmbedding(FrozenLayer):
    def forward(self, input: Tensor) -> Tensor:
        return self.matrix.rows(input)


class FrozenLinear(FrozenLayer):
    def __init__(self, layer: Any, matrix: FrozenMatrix, lora: LayerAdapter | None) -> None:
        super().__init__(matrix)
        stored = matrix.stored
        self.bias: Tensor | None = layer.bias
        self.is_transposed = not (isinstance(layer, nn.Linear) or matrix.packing)
        self.out_features, self.in_features = shape_of(layer)
        self.scale, self.is_dora = lora and lora.scale, bool(lora and lora.is_dora)
        if lora:
            self.lora_dropout = nn.Dropout(lora.dropout)
            self.lora_A = nn.Linear(self.in_features, lora.rank, bias=False, device=stored.device)
            self.lora_B = nn.Linear(lora.rank, self.out_features, bias=False, device=stored.device)
        if self.is_dora:
            self.lora_magnitude_vector = nn.Parameter(torch.ones(self.out_features, device=stored.device))

    @property
    def oriented(self) -> FrozenMatrix:
        """The matrix as [out, in]."""
        return FrozenMatrix(self.stored.T) if self.is_transposed else self.matrix

    def forward(self, input: Tensor) -> Tensor:
        x, matrix = input.reshape(-1, self.in_features), self.oriented
        if not self.scale:
            y = frozen_product(x, matrix)
        elif self.training and self.lora_dropout.p:
            dropped = self.lora_dropout(x)
            low = self.lora_A(dropped) * self.scale
            y = torch.addmm(frozen_product(x, matrix), low, self.lora_B.weight.T)
            if self.is_dora:  # As in PEFT, all that it changes sees the dropped input.
                changed = torch.addmm(frozen_product(dropped, matrix), low, self.lora_B.weight.T)
                y = y + (changed * (self.gain(matrix) - 1)).to(y.dtype)
        else:
            factors = self.lora_A.weight * self.scale, self.lora_B.weight
            y = frozen_product(x, matrix, *factors, recompute=getattr(input, "recompute", None))
            if self.is_dora:
                y = (y * self.gain(matrix)).to(y.dtype)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return y.view(*input.shape[:-1], self.out_features)

    def gain(self, matrix: FrozenMatrix) -> Tensor:
        """Return DoRA's factor on each output. The lengths that it divides by count as constants."""
        with torch.no_grad():
            down, up = self.lora_A.weight.float() * cast(float, self.scale), self.lora_B.weight.float()
            lengths = row_lengths(matrix.squared_lengths(), frozen_product(down, matrix).T, down, up)
        return self.lora_magnitude_vector / lengths


class FrozenStackedLinear(FrozenLayer):
    def __init__(self, layer: StackedLinear, matrix: FrozenMatrix, lora: LayerAdapter | None) -> None:
        super().__init__(matrix)
        self.bias, self.scale = layer.bias, lora and lora.scale
        if lora:
            (count, outputs, inputs), device = layer.weight.shape, matrix.stored.device
            self.lora_dropout = nn.Dropout(lora.dropout)
            self.lora_A = StackedLinear(count, inputs, lora.rank, device=device)
            self.lora_B = StackedLinear(count, lora.rank, outputs, device=device)

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        y = grouped_linear(x, groups, self.stored, self.bias, self.packing)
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
    """Freeze a model in place, and add its adapter.

    Frozen matrices keep `dtype`, and all else is in fp32. A packed one gets empty rows, to be written later.
    """
    model.requires_grad_(False)
    for name in plan.whole:
        model.get_parameter(name).requires_grad_()
    castable = {
        name: layer for name, layer in castable_layers(model).items() if not layer.weight.requires_grad
    }
    matrices: dict[Tensor, FrozenMatrix] = {}  # A tied one stays one.
    for name in dict.fromkeys([*castable, *plan.layers]):
        owner, _, leaf = name.rpartition(".")
        layer: Any = getattr(model.get_submodule(owner), leaf)
        if not (name in castable or is_linear(layer)):
            adapt_parameter(model, plan, name)
            continue
        if layer.weight not in matrices:
            kept = dtype if name in castable else torch.float32
            matrices[layer.weight] = _frozen_matrix(layer, plan.packed.get(f"{name}.weight"), kept)
        matrix = matrices[layer.weight]
        kind = FrozenLinear if is_linear(layer) else FrozenStackedLinear
        is_embedding = isinstance(layer, nn.Embedding)
        frozen = FrozenEmbedding(matrix) if is_embedding else kind(layer, matrix, plan.layers.get(name))
        model.set_submodule(name, frozen)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    add_token_rows(model, plan)


def _frozen_matrix(layer: Any, format: PackedFormat | None, dtype: torch.dtype) -> FrozenMatrix:
    if format is None:
        layer.weight.data = layer.weight.data.to(dtype)
        return FrozenMatrix(layer.weight.data)
    shape = format.packed_shape(shape_of(layer) if is_linear(layer) else tuple(layer.weight.shape))
    return FrozenMatrix(layer.weight.new_empty(shape, dtype=torch.uint8), packing_of(format))


def project(x: Tensor, layer: Any) -> Tensor:
    """Multiply by the matrix of a head without a bias, or of an embedding that serves as one."""
    if not isinstance(layer, FrozenLayer):
        return F.linear(x, layer.weight)
    logits = frozen_product(x.flatten(0, -2), layer.matrix)
    if x.ndim > 2:  # The gradient of a view is copied once the loss has written over it.
        logits = logits.unflatten(0, x.shape[:-1])
    return with_trained_logits(layer, (x,), logits) if hasattr(layer, "token_rows") else logits
