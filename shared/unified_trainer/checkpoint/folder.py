"""One checkpoint on disk. Reading and writing it needs NumPy alone."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from unified_trainer.checkpoint.manifest import (
    DamagedCheckpoint,
    FileRecord,
    Manifest,
    RunState,
    Slice,
    TensorRecord,
    read_manifest,
    write_manifest,
)
from unified_trainer.disk import sha256_of, whole_folder
from unified_trainer.engine.protocol import WEIGHTS, Array

TensorGroups = Iterable[tuple[str, dict[str, Array]]]


def write_checkpoint(path: Path, state: RunState, groups: TensorGroups, texts: Mapping[str, str]) -> None:
    """Write a checkpoint that appears whole or not at all. `groups` may be made one at a time."""
    with whole_folder(path) as folder:
        tensors = {}
        for group, arrays in groups:
            tensors[group] = _write_group(folder, group, arrays)
            del arrays  # Free one group before the next is copied from the device.
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        files = {
            file.name: FileRecord(size=file.stat().st_size, sha256=sha256_of(file))
            for file in sorted(folder.iterdir())
        }
        write_manifest(folder, Manifest(**dict(state), tensors=tensors, files=files))


def _write_group(folder: Path, group: str, arrays: dict[str, Array]) -> dict[str, TensorRecord]:
    file = "model.safetensors" if group == WEIGHTS else f"{group}.safetensors"
    save_tensors(folder / file, arrays)
    return {
        name: TensorRecord(
            shape=array.shape,
            dtype=array.dtype.name,
            slices=(Slice(file=file, start=(0,) * array.ndim, shape=array.shape),),
        )
        for name, array in arrays.items()
    }


def save_tensors(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str] = {}) -> None:
    # safetensors stores an array's memory as it lies, whatever its strides say.
    laid_out = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    save_file(laid_out, path, {"format": "pt", **metadata})


class Checkpoint:
    """A checkpoint opened for reading. No file is used before its checksum has been verified."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self._verified: set[str] = set()

    def verify(self, files: Iterable[str] | None = None) -> None:
        """Raise `DamagedCheckpoint` unless the given files, by default all, are as they were written."""
        for name in sorted(set(self.manifest.files if files is None else files) - self._verified):
            file, expected = self.path / name, self.manifest.files[name]
            if not file.is_file():
                raise DamagedCheckpoint(self.path, f"{name} is missing")
            if (size := file.stat().st_size) != expected.size:
                raise DamagedCheckpoint(self.path, f"{name} has {size} bytes, not {expected.size}")
            if sha256_of(file) != expected.sha256:
                raise DamagedCheckpoint(self.path, f"{name} does not match its checksum")
            self._verified.add(name)

    def tensors(self, group: str) -> Iterator[tuple[str, Array]]:
        """The tensors of a group by name, read one at a time."""
        for name, record in self.manifest.tensors[group].items():
            self.verify(part.file for part in record.slices)
            tensor = np.empty(record.shape, record.dtype)
            for part in record.slices:
                box = tuple(slice(at, at + size) for at, size in zip(part.start, part.shape, strict=True))
                with safe_open(self.path / part.file, "numpy") as file:
                    tensor[box] = file.get_tensor(name)
            yield name, tensor

    def tokenizer_files(self) -> dict[str, str]:
        names = [name for name in self.manifest.files if name.startswith("tokenizer")]
        self.verify(names)
        return {name: (self.path / name).read_text(encoding="utf-8") for name in names}
