"""How one of a model's tensors lies in a GGUF file, as steps that can be undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unified_trainer.engine.layout import Shape
from unified_trainer.engine.protocol import Array
from unified_trainer.models.packed import Packed, PackedFormat
from unified_trainer.models.parameter import Parameter


class Regroup(NamedTuple):
    """A new order along an axis: from `start` on, `groups` groups of `members` runs become the reverse.

    With 2 groups of 3, `abc def` becomes `ad be cf`. A longer axis repeats that.
    """

    groups: int
    members: int
    run: int = 1
    start: int = 0

    def order(self, length: int) -> NDArray[np.intp]:
        order = np.arange(length)
        runs = order[self.start :].reshape(-1, self.groups, self.members, self.run)
        return np.concatenate([order[: self.start], runs.swapaxes(1, 2).ravel()])

    def undone(self) -> "Regroup":
        return self._replace(groups=self.members, members=self.groups)


class ValueChange(NamedTuple):
    """A change to each element of a vector, in fp32."""

    write: Callable[[Array], Array]
    read: Callable[[Array], Array]


def plus_one(factor: float = 1.0) -> ValueChange:
    """Return the change from the weight of a norm that adds 1 to that of a plain one, times `factor`."""
    return ValueChange(lambda x: (x + 1) * np.float32(factor), lambda x: x / np.float32(factor) - 1)


@dataclass(frozen=True)
class Placement:
    parameter: Parameter
    names: tuple[str, ...]
    """The file's tensors. Several share the rows equally, once those are in order."""
    rows: Regroup | None = None
    columns: Regroup | None = None
    values: ValueChange | None = None
    is_squeezed: bool = False
    """The file leaves out the last axis but one, whose size is 1."""

    @property
    def _whole_shape(self) -> Shape:
        shape = self.parameter.shape
        return (*shape[:-2], shape[-1]) if self.is_squeezed else shape

    @property
    def _row_axis(self) -> int:
        return -2 if self.parameter.name.endswith(".weight") and len(self._whole_shape) > 1 else -1

    @property
    def shape(self) -> Shape:
        """The shape of each of the file's tensors."""
        shape = list(self._whole_shape)
        shape[self._row_axis] //= len(self.names)
        return tuple(shape)

    def parts(self, tensor: Array) -> dict[str, Array]:
        """Return the file's tensors."""
        tensor = tensor.reshape(self._whole_shape)
        if self.values:
            tensor = self.values.write(tensor.astype(np.float32))
        tensor = _ordered(_ordered(tensor, self.columns, -1), self.rows, self._row_axis)
        return dict(zip(self.names, np.split(tensor, len(self.names), self._row_axis), strict=True))

    def factors(self, down: Array, up: Array) -> dict[str, tuple[Array, Array]]:
        """Return the two factors of an update to each of the file's tensors, given those to ours."""
        down, up = _ordered(down, self.columns, -1), _ordered(up, self.rows, -2)
        parts = np.split(up, len(self.names), -2)
        return {name: (down, part) for name, part in zip(self.names, parts, strict=True)}

    def joined(self, parts: Sequence[Array]) -> Array:
        """Undo `parts`."""
        tensor = self._joined_rows([part.reshape(self.shape) for part in parts])
        tensor = _ordered(tensor, self.columns and self.columns.undone(), -1)
        if self.values:
            tensor = self.values.read(tensor.astype(np.float32))
        return tensor.reshape(self.parameter.shape)

    def keeps(self, format: PackedFormat) -> bool:
        """Return whether a matrix can be put in our order without being decoded."""
        is_matrix = self.parameter.role is not None and not self.is_squeezed
        return is_matrix and (self.columns is None or self.columns.run % format.group_size == 0)

    def joined_packed(self, parts: Sequence[Packed]) -> Packed:
        """Do as `joined` does, for parts in one format that it `keeps`."""
        format = parts[0].format
        whole = Packed(format, self._joined_rows([x.rows.reshape(*self.shape[:-1], -1) for x in parts]))
        if self.columns is None:
            return whole

        def in_order(array: Any) -> Any:
            assert self.columns is not None
            run = self.columns.run * array.shape[-1] // self.shape[-1]
            return _ordered(array, self.columns.undone()._replace(run=run), -1)

        return Packed.of(format, *(in_order(array) for array in whole.parts() if array is not None))

    def _joined_rows(self, parts: Sequence[Array]) -> Array:
        whole = np.concatenate(parts, self._row_axis) if len(parts) > 1 else parts[0]
        return _ordered(whole, self.rows and self.rows.undone(), self._row_axis)


def _ordered(tensor: Array, regroup: Regroup | None, axis: int) -> Array:
    return tensor.take(regroup.order(tensor.shape[axis]), axis) if regroup else tensor
