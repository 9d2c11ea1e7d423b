"""One checkpoint on disk. Unless Orbax holds its tensors, reading it needs NumPy alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from unified_trainer.checkpoint.manifest import (
    MANIFEST,
    DamagedCheckpoint,
    FileRecord,
    TensorRecord,
    read_manifest,
)
from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.models.source_files import MORE_TEMPLATES, SOURCE_FILES
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import sha256_of

ORBAX = "orbax"
"""The subfolder that Orbax writes, in a checkpoint of that format."""
_TOKENIZER_PREFIXES = ("tokenizer", "chat_template", MORE_TEMPLATES)


class OrbaxPlugin(Protocol):
    def start_saving(self, folder: Path, state: Any, groups: Sequence[str], /) -> Callable[[], None]:
        """Start to write a JAX engine's tensors, and return a function that waits for the files."""

    def read_group(self, folder: Path, records: Mapping[str, TensorRecord]) -> Iterator[tuple[str, Array]]:
        """Yield the tensors of one group with their names."""


ORBAX_FILES = Plugin[OrbaxPlugin]("orbax", extra="jax")


def save_tensors(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str] = {}) -> None:
    # safetensors stores an array's memory as it lies, whatever its strides say.
    laid_out = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    save_file(laid_out, path, {"format": "pt", **metadata})


def foreign_names(folder: Path) -> list[str]:
    """Return the names that someone has put into a checkpoint since it was written."""
    if not (folder / MANIFEST).exists():
        return []
    written = {MANIFEST, *(name.partition("/")[0] for name in read_manifest(folder).files)}
    return [path.name for path in folder.iterdir() if path.name not in written]


def verify_file(folder: Path, name: str, expected: FileRecord) -> None:
    """Raise `DamagedCheckpoint` unless a file of the checkpoint in this folder is as it was written."""
    file = folder / name
    if not file.is_file():
        raise DamagedCheckpoint(folder, f"{name} is missing")
    if (size := file.stat().st_size) != expected.size:
        raise DamagedCheckpoint(folder, f"{name} has {size} bytes, not {expected.size}")
    if sha256_of(file) != expected.sha256:
        raise DamagedCheckpoint(folder, f"{name} does not match its checksum")


class Checkpoint:
    """A checkpoint opened for reading. No file is used before its checksum has been verified."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self._verified: set[str] = set()

    @property
    def config(self) -> RunConfig:
        if self.manifest.config is None:
            raise InputError(
                f"{self.path} was written by a `Trainer` in Python, not by a config's run. Resume it with "
                "that `Trainer`, or take only its weights, with `model.pretrained` or `load_into`."
            )
        return self.manifest.config

    def trainer_state(self, name: str) -> Any:
        """Return what the `Trainer` of this name stored, still encoded."""
        record = self.manifest.trainer
        if record is None or record.name != name:
            writer = f"`{record.name}`" if record else "a config's run"
            raise InputError(
                f"{self.path} was written by {writer}, so `{name}` cannot resume it. Take only its weights, "
                "with `load_into`."
            )
        return record.state

    def verify(self, files: Iterable[str] | None = None) -> None:
        """Raise `DamagedCheckpoint` unless the given files, by default all, are as they were written."""
        for name in sorted(set(self.manifest.files if files is None else files) - self._verified):
            verify_file(self.path, name, self.manifest.files[name])
            self._verified.add(name)

    def mark_verified(self) -> None:
        """Note that the processes of the run have just checked all files between them."""
        self._verified = set(self.manifest.files)

    def verify_groups(self, *groups: str) -> None:
        records = [record for group in groups for record in self.manifest.tensors.get(group, {}).values()]
        folders = tuple(f"{ORBAX}/{group}/" for group in groups)
        self.verify(shard.file for record in records for shard in record.slices)
        self.verify(name for name in self.manifest.files if name.startswith(folders))

    def specs(self, group: str) -> dict[str, TensorSpec]:
        records = self.manifest.tensors.get(group, {})
        return {name: TensorSpec(record.shape, record.dtype) for name, record in records.items()}

    def tensors(
        self, group: str, rows_of: Callable[[str], range | None] = lambda name: None
    ) -> Iterator[tuple[str, Array]]:
        """Yield a group's tensors with their names. Rows outside `rows_of` may be left as zeros."""
        records = self.manifest.tensors.get(group, {})
        self.verify_groups(group)
        if self.manifest.storage == "orbax" and records:
            orbax = ORBAX_FILES.load(f"Reading {self.path}, which Orbax wrote,")
            yield from orbax.read_group(self.path / ORBAX / group, records)
            return
        for name, record in records.items():
            tensor = np.zeros(record.shape, numpy_dtype(record.dtype))
            rows = rows_of(name)
            for shard in record.slices:
                if rows is not None and not rows.start - shard.shape[0] < shard.start[0] < rows.stop:
                    continue
                box = tuple(slice(at, at + size) for at, size in zip(shard.start, shard.shape, strict=True))
                with safe_open(self.path / shard.file, "numpy") as file:
                    tensor[box] = file.get_tensor(name)
            yield name, tensor

    def tokenizer_files(self) -> dict[str, str]:
        return self._texts([name for name in self.manifest.files if name.startswith(_TOKENIZER_PREFIXES)])

    def other_texts(self) -> dict[str, str]:
        beside = (name for name in self.manifest.files if "/" not in name and name.endswith((".json", ".py")))
        return self._texts([name for name in beside if not name.startswith("tokenizer")])

    def source_files(self) -> dict[str, bytes]:
        """Return the unchanged files of the pretrained model and the tokenizer, if it keeps them."""
        names = [name for name in self.manifest.files if name.startswith(f"{SOURCE_FILES}/")]
        self.verify(names)
        return {name.partition("/")[2]: (self.path / name).read_bytes() for name in names}

    def _texts(self, names: list[str]) -> dict[str, str]:
        self.verify(names)
        return {name: (self.path / name).read_text(encoding="utf-8") for name in names}
