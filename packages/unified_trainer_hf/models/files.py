"""The files of a model, in a local folder or in the Hub's cache."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It teaches NumPy the names of bf16 and fp8.
import numpy as np
from safetensors import SafetensorError, safe_open

from unified_trainer.engine.layout import Shape, TensorSpec
from unified_trainer.engine.protocol import Array
from unified_trainer.models.source_files import MODEL_FILES, TOKENIZER_FILES, read_files
from unified_trainer.utils.encoding import read_text
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.hub import fetch_file, fetch_settings

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file."""

    file: Path
    name: str
    spec: TensorSpec
    start: int
    """The place of its first byte in the file."""
    format: str | None
    """The framework that wrote the file, as its header names it."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.spec.shape) * np.dtype(self.spec.dtype).itemsize

    def read(self) -> Array:
        # safetensors gives NumPy no fp8, and the pages of a memory map would be a second copy.
        data = np.fromfile(self.file, np.uint8, self.nbytes, offset=self.start)
        if len(data) < self.nbytes:
            raise InputError(f"{self.file} has been cut short while it was read. Fetch it again.")
        return data.view(self.spec.dtype).reshape(self.spec.shape)


class LazyTensor(NamedTuple):
    """A tensor whose shape and type are known before it is read."""

    spec: TensorSpec
    read: Callable[[], Array]

    @classmethod
    def of(cls, parts: list[Any], shape: Shape, join: Callable[..., Array]) -> "LazyTensor":
        """Return the tensor that `join` makes of the parts, once they are read."""
        return cls(TensorSpec(shape, parts[0].spec.dtype), lambda: join(*(part.read() for part in parts)))


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    """The folder or the Hub name that the user gave."""
    folder: Path
    revision: str | None = None

    @classmethod
    def open(cls, path: Path, revision: str | None) -> "ModelFiles":
        return cls(path, path if path.is_dir() else fetch_settings(path.as_posix(), revision), revision)

    @property
    def commit(self) -> str | None:
        return None if self.folder == self.path else self.folder.name

    @property
    def tokenizer(self) -> str | None:
        """The value of `data.tokenizer` that names the model's tokenizer, if it has one."""
        if not any(map(self.has, ("tokenizer.json", "vocab.json", "tokenizer.model"))):
            return None
        return f"{self.path.as_posix()}@{self.revision}" if self.revision else self.path.as_posix()

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def text(self, name: str) -> str:
        try:
            return read_text(self.folder / name)
        except OSError as error:
            raise InputError(f"{self.path / name} cannot be read: {error.strerror}. Restore it.") from None

    def json(self, name: str) -> dict[str, Any]:
        try:
            values = json.loads(self.text(name))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"{self.path / name} is not JSON: {error}. Correct it, or fetch it again."
            ) from None
        if not isinstance(values, dict):
            raise InputError(f"{self.path / name} holds no settings. Correct it, or fetch it again.")
        return values

    def fetch_code(self) -> None:
        if self.commit:
            fetch_settings(self.path.as_posix(), self.commit, code=True)

    def source_files(self) -> dict[str, bytes]:
        """Return the settings, the tokenizer, and any Python files that these name. None is imported."""
        files = read_files(self.folder, MODEL_FILES + TOKENIZER_FILES if self.tokenizer else MODEL_FILES)
        if not any(b'"auto_map"' in content for name, content in files.items() if "config" in name):
            return files
        with suppress(InputError):  # Offline, the model still works with the library's own code.
            self.fetch_code()
        return files | read_files(self.folder, ["*.py"])

    def tensors(self, stem: str) -> dict[str, StoredTensor]:
        """Return the tensors of one safetensors file, or of the shards that its index lists, once fetched."""
        names = [f"{stem}.safetensors"]
        index = f"{stem}.safetensors.index.json"
        if self.has(index) and not self.has(names[0]):
            shards = self.json(index).get("weight_map")
            names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
            if not names or any(Path(name).name != name for name in names):
                raise InputError(
                    f"{self.path / index} needs a `weight_map` of files beside it. Fetch it again."
                )
        tensors = {}
        for name in names:
            with self._open_safetensors(name) as file, (self.folder / name).open("rb") as raw:
                # The library has checked that the tensors follow the header, and each other, without a gap.
                start = 8 + int.from_bytes(raw.read(8), "little")
                format = (file.metadata() or {}).get("format")
                for key in file.offset_keys():
                    view = file.get_slice(key)
                    if view.get_dtype() not in _DTYPES:
                        raise quantized_error(self.path, f"`{key}` is {view.get_dtype()}")
                    spec = TensorSpec(tuple(view.get_shape()), _DTYPES[view.get_dtype()])
                    tensors[key] = StoredTensor(self.folder / name, key, spec, start, format)
                    start += tensors[key].nbytes
        return tensors

    def metadata(self, stem: str) -> dict[str, str]:
        with self._open_safetensors(f"{stem}.safetensors") as file:
            return file.metadata() or {}

    def _open_safetensors(self, name: str) -> Any:
        file = self.folder / name
        if self.commit and not file.is_file():
            fetch_file(self.path.as_posix(), self.commit, name)
        if not file.is_file():
            pickled = next(self.folder.glob("*model*.bin"), None)
            fix = "Fetch it."
            if pickled:
                fix = f"{pickled.name} is a pickle, which is not read: save it again with `save_pretrained`."
            raise InputError(f"{self.path} has no {name}. {fix}")
        try:
            with file.open("rb") as opened:
                if opened.read(8) == b"version ":
                    raise InputError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            return safe_open(file, "numpy", backend="pread")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{file} is damaged or cut short: {error}. Fetch it again.") from None


def quantized_error(path: Path, sign: str) -> InputError:
    return InputError(
        f"{path} is quantized ({sign}), in a way that is not read. Name the model in bf16, fp16 or fp32, "
        "or in MLX's affine format, MXFP4, NF4, block-scaled FP8, compressed-tensors' int4 or GGUF."
    )
