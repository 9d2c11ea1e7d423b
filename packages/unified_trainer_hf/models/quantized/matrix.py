"""What the readers of all schemes share: a matrix that lies in several tensors, and the checks on those."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from unified_trainer.engine.layout import Shape, TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.models.packed import Packed, PackedFormat, unpack_codes
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.models.files import StoredTensor

FLOATS = tuple(PRECISIONS.values())
PackedParts = tuple[Array, Array, Array | None]
"""The stream of codes, by rows or flat, then each group's scale, and its bias if the format has one."""


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix in a folder, under the name that it would have there if it were dense."""

    name: str
    shape: Shape
    format: PackedFormat
    """The format of its codes. If that does not fit its width, only `read` works."""
    load: Callable[[], PackedParts]

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, "float32")

    def rows(self) -> Array:
        """Return the packed rows, if the format fits."""
        stream, scales, biases = self.load()
        return Packed.of(self.format, stream.reshape(*self.shape[:-1], -1), scales, biases).rows

    def read(self) -> Array:
        """Return the weights in fp32."""
        with np.errstate(all="ignore"):  # What is not finite is refused later.
            if self.format.fits(self.shape[-1]):
                return Packed(self.format, self.rows()).decoded()
            stream, scales, biases = self.load()
            codes = unpack_codes(np, stream.view(np.uint8), self.format.bits)
            codes = codes[: math.prod(self.shape)] if codes.ndim == 1 else codes[..., : self.shape[-1]]
            codes, table = codes.reshape(*scales.shape, -1), self.format.table
            values = np.array(table, np.float32)[codes] if table else codes
            weights = values * scales.astype(np.float32)[..., None]
            if biases is not None:
                weights += biases.astype(np.float32)[..., None]
            return weights.reshape(self.shape)


Source = StoredTensor | QuantizedMatrix


class FolderTensors:
    """The tensors of a folder, from which a scheme takes those that make up its matrices."""

    def __init__(self, path: Path, stored: Mapping[str, StoredTensor]) -> None:
        self.path, self.left = path, dict(stored)

    def take(self, name: str, dtypes: Collection[str], shape: Shape | None = None) -> StoredTensor:
        if (tensor := self.left.pop(name, None)) is None:
            raise self.damaged(f"it lacks `{name}`")
        if tensor.spec.dtype not in dtypes:
            raise self.damaged(f"`{name}` is {tensor.spec.dtype}, not {' or '.join(dtypes)}")
        if shape is not None and tensor.spec.shape != shape:
            raise self.damaged(f"`{name}` has the shape {tensor.spec.shape}, not {shape}")
        return tensor

    def take_matrix(self, name: str, dtypes: Collection[str]) -> StoredTensor:
        """Take a tensor of any shape that has rows and columns."""
        tensor = self.take(name, dtypes)
        if len(tensor.spec.shape) < 2 or 0 in tensor.spec.shape:
            raise self.damaged(f"`{name}` has the shape {tensor.spec.shape}, which is no matrix's")
        return tensor

    def damaged(self, problem: str) -> InputError:
        return InputError(f"{self.path} is damaged: {problem}. Fetch it again.")

    def disagrees(self, name: str, found: str, claimed: str) -> InputError:
        return InputError(
            f"{self.path} does not fit its own config.json, which gives {claimed}: `{name}` has {found}. "
            "Correct that file, or fetch the model again."
        )


class Scheme:
    """A way to store quantized matrices. Its constructor refuses settings that it does not compute."""

    name: ClassVar[str]
    is_out_by_in: ClassVar[bool] = True
    """Its matrices are [out, in] even where dense ones are stored transposed."""

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        self.settings, self.path = settings, path

    def owner(self, tensor: StoredTensor) -> str | None:
        """Return the name of the matrix if this tensor shows that one is quantized."""
        raise NotImplementedError

    def matrix(self, name: str, tensors: FolderTensors) -> QuantizedMatrix:
        raise NotImplementedError

    def gathered(self, stored: Mapping[str, StoredTensor]) -> dict[str, Source]:
        """Return a folder's tensors, with one entry for all that make up a matrix."""
        tensors = FolderTensors(self.path, stored)
        names = dict.fromkeys(filter(None, map(self.owner, stored.values())))
        if not names:
            raise tensors.damaged(
                f"its config.json says that it is quantized ({self.name}), but no tensor is"
            )
        matrices = {name: self.matrix(name, tensors) for name in names}
        if twice := next((name for name in names if name in tensors.left), None):
            raise tensors.damaged(f"it has `{twice}` both dense and quantized")
        return {**tensors.left, **matrices}

    def unusable(self, key: str, value: Any) -> InputError:
        return InputError(
            f"{self.path / 'config.json'} is quantized with `{key}`: {value!r:.80}, which {self.name} cannot "
            "have. Correct it, or fetch it again."
        )


def is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**40


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def by_group(values: Array, columns: int, block: int) -> Array:
    """Return a value for each group of gcd(`columns`, `block`) weights, given one for each block of a row.

    The last block may be cut short.
    """
    return values[..., np.arange(0, columns, math.gcd(columns, block)) // block]
