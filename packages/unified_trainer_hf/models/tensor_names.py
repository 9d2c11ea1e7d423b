"""Maps the tensors of a built-in model to those in Transformers' files."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unified_trainer.engine.layout import Shape
from unified_trainer.engine.protocol import Array
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.parameter import Parameter

HEAD = "lm_head.weight"
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)\.(weight|bias)")


class StoredParts(NamedTuple):
    """The tensors of a file that make up one of ours. Experts that lie apart are several, of one shape."""

    names: list[str]
    shape: Shape
    is_transposed: bool = False
    axis: int = 0
    """Stacked along this axis, the parts have our tensor's elements in order."""
    plus_one: bool = False
    """The file has our values plus 1."""

    def joined(self, parts: list[Array], shape: Shape) -> Array:
        if self.is_transposed:
            return parts[0].swapaxes(-1, -2)
        if self.plus_one:
            return parts[0].astype(np.float32) - 1
        return parts[0] if parts[0].shape == shape else np.stack(parts, self.axis).reshape(shape)

    def parts(self, tensor: Array) -> Iterator[tuple[str, Array]]:
        """Undo `joined`. The last axis may have another size than ours, as that of packed rows has."""
        if self.is_transposed:
            tensor = tensor.swapaxes(-1, -2)
        if len(self.names) == 1 and tensor.ndim == len(self.shape):
            return zip(self.names, [tensor + 1 if self.plus_one else tensor], strict=True)
        shape = [*self.shape[:-1], -1]
        shape.insert(self.axis, len(self.names))
        return zip(self.names, np.moveaxis(tensor.reshape(shape), self.axis, 0), strict=True)


@dataclass(frozen=True)
class TensorNames:
    """One of the ways in which a family's tensors are named in files."""

    model: DecoderConfig
    body: str
    """The start of the names of all but the head."""
    head: str
    experts_apart: bool

    @classmethod
    def published(cls, model: DecoderConfig, *, is_wrapped: bool) -> "TensorNames":
        """Return the naming of the family's published models, which every tool reads."""
        hf_format, body, head = model.hf_format, f"{model.architecture().body_name}.", HEAD
        if is_wrapped and hf_format.wrapper:
            body, head = hf_format.wrapper.body, f"{hf_format.wrapper.head}weight"
        return cls(model, body, head, hf_format.experts == "apart")

    @classmethod
    def found_in(cls, model: DecoderConfig, names: Collection[str]) -> "TensorNames":
        """Return the naming of a file with these names. A model saved without its head has no prefix."""
        architecture = model.architecture()
        bodies = [f"{architecture.body_name}.", "model.language_model.", "language_model.model.", ""]
        body = next(
            (body for body in bodies if f"{body}{architecture.final_norm.name}.weight" in names), bodies[0]
        )
        head = f"language_model.{HEAD}" if f"language_model.{HEAD}" in names else HEAD
        are_apart = any(name.startswith(body) and ".experts.0." in name for name in names)
        return cls(model, body, head, are_apart and model.hf_format.experts != "transposed")

    @cached_property
    def stored(self) -> dict[str, StoredParts]:
        """How each of the model's tensors is stored, by our names and in the order of the forward pass."""
        return {parameter.name: self._stored(parameter) for parameter in self.model.parameters()}

    def _stored(self, parameter: Parameter) -> StoredParts:
        hf_format, shape = self.model.hf_format, parameter.shape
        name = self.head if parameter.name == HEAD else self.body + parameter.name.partition(".")[2]
        is_transposed = name.endswith(hf_format.transposed)
        if stacked := _STACKED.fullmatch(name):
            experts, projection, kind = stacked.groups()
            if self.experts_apart:
                parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
                names = [f"{experts}.{index}.{part}.weight" for index in range(shape[0]) for part in parts]
                return StoredParts(names, (shape[1] // len(parts), shape[2]))
            name = f"{experts}.{projection}{'_bias' if kind == 'bias' else ''}"
            is_transposed = kind == "weight" and hf_format.experts == "transposed"
        return StoredParts(
            [name], (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape, is_transposed
        )
