"""A flat state dict in one file, as `.pth` or as safetensors."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import InputError

FILE_VERSION = 1
SUFFIXES = (".pth", ".safetensors")
_METADATA = "unified_trainer"
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class PthPlugin(Protocol):
    """Reads and writes a flat state dict in torch's file format."""

    def read(self, path: Path) -> dict[str, Array]: ...

    def write(self, path: Path, tensors: Mapping[str, Array]) -> None: ...


PTH_FILES = Plugin[PthPlugin]("pth", extra="torch")


@dataclass(frozen=True)
class TensorFile:
    """An open file of floats, whose tensors are read one at a time."""

    path: Path
    specs: Mapping[str, TensorSpec]
    read: Callable[[str], Array]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What we wrote beside the tensors. Only a safetensors file has room for that."""

    @classmethod
    def open(cls, path: Path) -> "TensorFile":
        """Open a file, whose content and not its name decides the format."""
        try:
            with path.open("rb") as file:
                head = file.read(9)
            if head[8:] == b"{":
                return cls._open_safetensors(path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
        if head.startswith(b"version h"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if not head.startswith((b"PK", b"\x80")):
            raise InputError(f"{path} is no model. Name a run, a checkpoint, or a .pth or .safetensors file.")
        tensors = PTH_FILES.load(f"Reading {path}").read(path)
        specs = {name: TensorSpec(tensor.shape, tensor.dtype.name) for name, tensor in tensors.items()}
        return cls(path, specs, tensors.__getitem__)

    @classmethod
    def _open_safetensors(cls, path: Path) -> "TensorFile":
        try:
            file = safe_open(path, "numpy")
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            settings = dict(json.loads((file.metadata() or {}).get(_METADATA, "{}")))
        except (SafetensorError, ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged or cut short: {error}. Fetch or export it again.") from None
        if settings.pop("version", FILE_VERSION) != FILE_VERSION:
            raise InputError(f"{path} was written by a later release. Upgrade unified-trainer.")
        specs = {}
        for name, part in parts.items():
            if part.get_dtype() not in _FLOATS:
                raise InputError(f"{path}: {name} is {part.get_dtype()}. Name a file that is not quantized.")
            dtype = numpy_dtype(_FLOATS[part.get_dtype()])  # This makes bf16 known to safetensors.
            specs[name] = TensorSpec(tuple(part.get_shape()), dtype.name)
        return cls(path, specs, file.get_tensor, settings)


def write_tensor_file(
    path: Path, suffix: str, tensors: Mapping[str, Array], settings: Mapping[str, Any] = {}
) -> None:
    """Write the format that `suffix` names, whatever the path ends in."""
    if suffix == ".pth":
        PTH_FILES.load("Writing a .pth file").write(path, tensors)
    else:
        save_tensors(path, dict(tensors), {_METADATA: json.dumps({"version": FILE_VERSION, **settings})})
