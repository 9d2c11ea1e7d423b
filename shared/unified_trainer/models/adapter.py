"""What an adapter trains in a model, how its tensors start, and what they come to when merged."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unified_trainer.models.outline import Outline, block_of
from unified_trainer.models.packed import PackedFormat
from unified_trainer.models.parameter import Parameter

DOWN, UP, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
"""The suffixes of the names of a layer's two factors and of DoRA's lengths, as in PEFT."""
ROWS = ".token_rows"
"""The suffix of the rows that replace some of an embedding's or the head's."""

_TINY = 1e-24
"""Keeps DoRA from dividing by the length of a row of zeros."""


@dataclass(frozen=True)
class LayerAdapter:
    """The adapter of one linear layer. Each of stacked experts has factors of its own."""

    shape: tuple[int, ...]
    """The shape of the layer's matrix, as `Outline.layers` has it."""
    rank: int
    alpha: float
    scale: float
    dropout: float
    is_dora: bool

    def parameters(self, layer: str) -> list[Parameter]:
        """Return the tensors. B is zero, so the model starts as its base, and A is drawn as in PEFT."""
        *experts, outputs, inputs = self.shape
        shape, bound = (*experts, self.rank, inputs), 1 / math.sqrt(inputs)
        down = Parameter(
            layer + DOWN,
            shape,
            initializer=lambda random: random.uniform(-bound, bound, shape),
            role="linear",
        )
        factors = [down, Parameter(layer + UP, (*experts, outputs, self.rank), role="linear")]
        return [*factors, Parameter(layer + MAGNITUDE, (outputs,))] if self.is_dora else factors


def row_lengths(squares: Any, low: Any, down: Any, up: Any) -> Any:
    """Return the lengths of the rows of `W + up @ down` without forming that matrix, for any framework.

    `squares` has the squared lengths of W's rows, and `low` is `W @ down.T`.
    """
    return (squares + ((2 * low + up @ (down @ down.T)) * up).sum(-1) + _TINY) ** 0.5


@dataclass(frozen=True)
class AdapterPlan:
    """All that trains under an adapter. The rest of the model is frozen."""

    outline: Outline
    layers: Mapping[str, LayerAdapter]
    whole: tuple[str, ...]
    """The model's own tensors that train."""
    rows: Mapping[str, tuple[int, ...]]
    """The ids whose rows train, by the embedding or head that has them."""
    packed: Mapping[str, PackedFormat] = field(default_factory=dict)
    """The frozen matrices that stay packed. An engine is given their rows of bytes, under these names."""

    @property
    def trains_head(self) -> bool:
        return f"{self.outline.head_table}.weight" in self.whole

    def blocks_with_gradients(self, count: int) -> int:
        """Return how many of `count` blocks the backward pass goes through, down to the first that trains."""
        names = list(self.outline.parameters)
        trained = {*self.whole, *(self.outline.matrix_of(layer) for layer in (*self.layers, *self.rows))}
        start = next(index for index, name in enumerate(names) if name in trained)
        return count - next((block[1] for name in names[start:] if (block := block_of(name))), count)

    def rows_shape(self, table: str) -> tuple[int, int]:
        return len(self.rows[table]), self.outline.parameters[f"{table}.weight"].shape[1]

    def parameters(self) -> list[Parameter]:
        rows = [Parameter(table + ROWS, self.rows_shape(table)) for table in self.rows]
        factors = [one for name, layer in self.layers.items() for one in layer.parameters(name)]
        return [*rows, *factors, *(self.outline.parameters[name] for name in self.whole)]

    def initial_factors(
        self, read: Callable[[str], NDArray[Any]], seed: int
    ) -> Iterator[tuple[str, NDArray[np.float32]]]:
        """Yield the first values of the layers' adapters. `read` gives a tensor of the base."""
        for name, layer in self.layers.items():
            for parameter in layer.parameters(name)[:2]:
                yield parameter.name, parameter.initial_value(seed)
            if layer.is_dora:
                matrix = self._as_out_in(name, read(self.outline.matrix_of(name)))
                yield name + MAGNITUDE, np.linalg.norm(np.ascontiguousarray(matrix, np.float32), axis=1)

    def merged(self, name: str, tensor: NDArray[Any], adapter: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """Return a tensor of the base with the adapter's tensors merged into it."""
        layer = name.removesuffix(".weight")
        if name in adapter:
            return adapter[name]
        if layer in self.rows:
            tensor = tensor.astype(np.float32)
            tensor[list(self.rows[layer])] = adapter[layer + ROWS]
        elif settings := self.layers.get(layer):
            down, up = (adapter[layer + factor].astype(np.float32) for factor in (DOWN, UP))
            matrix = self._as_out_in(layer, tensor).astype(np.float32) + (settings.scale * up) @ down
            if settings.is_dora:
                lengths = np.sqrt(np.square(matrix).sum(1) + _TINY)
                matrix *= (adapter[layer + MAGNITUDE].astype(np.float32) / lengths)[:, None]
            tensor = self._as_out_in(layer, matrix)
        return tensor

    def _as_out_in(self, layer: str, matrix: NDArray[Any]) -> NDArray[Any]:
        return matrix.swapaxes(-1, -2) if layer in self.outline.transposed else matrix
