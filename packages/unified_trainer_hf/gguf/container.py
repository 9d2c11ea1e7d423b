"""Reads a GGUF file's metadata and tensors. Each size in its header is checked before it is used.

`gguf.GGUFReader` makes several arrays for each token of a vocabulary, and keeps the weights mapped.
"""

import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from unified_trainer.engine.protocol import Array
from unified_trainer.models.packed import Packed, PackedFormat
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer.utils.errors import InputError, prefix_errors
from unified_trainer_hf.gguf.blocks import DENSE_TYPES, byte_count, packed_format, repack

_VERSIONS = (2, 3)
_NUMBERS: dict[int, str] = {
    GGUFValueType[name]: f"<{code}"
    for name, code in zip(
        "UINT8 INT8 UINT16 INT16 UINT32 INT32 UINT64 INT64 FLOAT32 FLOAT64 BOOL".split(),  # noqa: SIM905
        "BbHhIiQqfd?",
        strict=True,
    )
}
_MOST_ENTRIES = 1 << 16
"""The most keys, and the most tensors. The largest models have a few thousand tensors."""
_MOST_ITEMS = 1 << 22
"""The most items in all lists. A vocabulary of 262,144 tokens takes 1.3 million with its merges."""
_MOST_HEADER_BYTES = 1 << 27
_MOST_NAME_BYTES = 1 << 10
_MOST_AXES = 4
_CHUNK_WEIGHTS = 1 << 19
"""The number of weights that are read and repacked at a time, few enough to stay in the CPU's cache."""
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)


class _Stamp(NamedTuple):
    """A file's status, which tells whether it is still the one whose header was read."""

    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """The shape of its weights, in NumPy's order."""
    file: Path
    start: int
    stamp: _Stamp

    @property
    def dtype(self) -> str:
        return DENSE_TYPES.get(self.type, "float32")

    @property
    def format(self) -> PackedFormat | None:
        """The format that `read` gives, or None for an array. An unsupported type is refused here."""
        with self._naming_errors():
            format = packed_format(self.type)
        return format if len(self.shape) > 1 else None

    def read(self) -> Array | Packed:
        with self._naming_errors(), _opened(self.file) as file:
            if _Stamp.of(os.fstat(file.fileno())) != self.stamp:
                raise InputError("the file changed while it was in use. Run the command again.")
            file.seek(self.start)
            if (format := packed_format(self.type)) is None:
                return _read_into(np.empty(self.shape, numpy_dtype(self.dtype)), file)
            packed = Packed(format, np.empty(format.packed_shape(self.shape), np.uint8))
            rows = packed.rows.reshape(-1, packed.rows.shape[-1])
            step, row_bytes = max(1, _CHUNK_WEIGHTS // self.shape[-1]), byte_count(self.type, self.shape[-1])
            for first in range(0, len(rows), step):
                chunk = rows[first : first + step]
                chunk[:] = repack(
                    self.type, _read_into(np.empty((len(chunk), row_bytes), np.uint8), file)
                ).rows
        return packed if len(self.shape) > 1 else packed.decoded()

    def _naming_errors(self) -> Any:
        return prefix_errors(f"{self.file}, tensor `{self.name}`")


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    """Plain values. Its lists are shared by all who opened the file, so leave them unchanged."""
    tensors: dict[str, GgufTensor]

    @classmethod
    def open(cls, path: Path) -> "GgufFile":
        """Read the header of a file, or those of all parts of a split one, given its first."""
        first = _open_part(path)
        tensors = dict(first.tensors)
        for number, other in enumerate(_other_parts(first), 1):
            part = _open_part(other)
            if _split_info(part) != (number, *_split_info(first)[1:]) or tensors.keys() & part.tensors.keys():
                raise InputError(f"{other} is not part {number + 1} of {path}. Fetch all parts again.")
            tensors |= part.tensors
        if first.metadata.get("split.count") and _split_info(first)[2] != len(tensors):
            raise _damaged(path, f"its parts have {len(tensors)} tensors, and not as many as it says")
        return cls(path, dict(first.metadata), tensors)


def _split_info(part: GgufFile) -> tuple[Any, ...]:
    """Return a part's number from 0, the number of parts, and the number of tensors in all of them."""
    return tuple(part.metadata.get(f"split.{key}", 0) for key in ("no", "count", "tensors.count"))


def _other_parts(first: GgufFile) -> Iterator[Path]:
    number, count, _ = _split_info(first)
    if not isinstance(count, int):
        raise _damaged(first.path, "`split.count` is no number")
    if count <= 1:
        return
    if not (name := _PART_NAME.fullmatch(first.path.name)):
        raise InputError(
            f"{first.path} is one of {count} parts, which are found by names that end like "
            f"-00001-of-{count:05}.gguf. Give them such names, and name the first."
        )
    if number:
        raise InputError(f"{first.path} is a later part. Name the first, {name[1]}-00001-of-{count:05}.gguf.")
    for other in range(2, count + 1):
        if not (part := first.path.with_name(f"{name[1]}-{other:05}-of-{count:05}.gguf")).exists():
            raise InputError(f"{first.path} is one of {count} parts, and {part.name} is missing. Fetch it.")
        yield part


def _open_part(path: Path) -> GgufFile:
    if not path.is_file():
        raise InputError(f"{path} is no file. Check the path; it starts at {Path.cwd()}.")
    return _read_header(path, _Stamp.of(path.stat()))


@lru_cache(8)
def _read_header(path: Path, stamp: _Stamp) -> GgufFile:
    """Read one file's header. A command opens a model several times, and a vocabulary takes a moment."""
    with _opened(path) as file:
        header = _Header(path, file, stamp.size)
        header.check_start()
        tensor_count = header.count("tensors", _MOST_ENTRIES)
        metadata = header.metadata(header.count("keys", _MOST_ENTRIES))
        entries = [header.tensor_entry() for _ in range(tensor_count)]
        end_of_header = file.tell()
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise _damaged(path, "`general.alignment` is no power of two")
    start_of_data = start = end_of_header + -end_of_header % alignment
    tensors: dict[str, GgufTensor] = {}
    for name, kind, shape, offset in entries:
        if name in tensors:
            raise _damaged(path, f"it has the tensor {name!r} twice")
        if start_of_data + offset != start:  # llama.cpp demands this too.
            raise _damaged(path, f"the tensor {name!r} overlaps the one before it, or leaves a gap")
        size = byte_count(kind, math.prod(shape))
        if start + size > stamp.size:
            raise _damaged(path, f"the tensor {name!r} ends at byte {start + size:,} of {stamp.size:,}")
        tensors[name] = GgufTensor(name, kind, shape, path, start, stamp)
        start += size + -size % alignment
    return GgufFile(path, metadata, tensors)


class _Header:
    """Reads the values of a header in turn. Each size is checked before anything of that size is made."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self._path = path
        self._file = file
        self._end = min(size, _MOST_HEADER_BYTES)
        self._items_left = _MOST_ITEMS
        self._reading = "its header"

    def check_start(self) -> None:
        start = self._file.read(8)
        if start == b"version ":
            raise InputError(f"{self._path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if len(start) < 8 or start[:4] != b"GGUF":
            raise InputError(f"{self._path} is no GGUF file: it starts with {start!r}. Fetch it again.")
        if int.from_bytes(start[4:], "big") in _VERSIONS:
            raise InputError(f"{self._path} is big-endian. Name the usual, little-endian file of the model.")
        if (version := int.from_bytes(start[4:], "little")) not in _VERSIONS:
            raise InputError(
                f"{self._path} has version {version} of GGUF, and only 2 and 3 are read. Name another file."
            )

    def count(self, what: str, most: int, code: str = "<Q") -> int:
        if (count := self._number(code)) > most:
            raise self._error(f"claims {count:,} {what}")
        return count

    def metadata(self, count: int) -> dict[str, Any]:
        metadata = {}
        for _ in range(count):
            if (key := self._name("key")) in metadata:
                raise _damaged(self._path, f"it has the key {key!r} twice")
            kind = self._number("<I")
            metadata[key] = self._list() if kind == GGUFValueType.ARRAY else self._value(kind)
        return metadata

    def tensor_entry(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name = self._name("tensor")
        shape = tuple(reversed([self._number("<Q") for _ in range(self.count("axes", _MOST_AXES, "<I"))]))
        number, offset = self._number("<I"), self._number("<Q")
        if number not in GGML_QUANT_SIZES:
            raise InputError(
                f"{self._path}: the tensor {name!r} has the unknown type {number}. The file is damaged, or "
                "from a later llama.cpp or a fork. Name a file such as Q4_K_M or Q8_0."
            )
        kind = GGMLQuantizationType(number)
        if 0 in shape or math.prod(shape[-1:]) % GGML_QUANT_SIZES[kind][0]:
            raise self._error(f"has the shape {list(shape)}, which {kind.name} cannot have")
        return name, kind, shape, offset

    def _name(self, of: str) -> str:
        self._reading = f"the name of a {of}"
        name = self._texts(1, _MOST_NAME_BYTES)[0]
        self._reading = f"the {of} {name!r}"
        return name

    def _value(self, kind: int) -> Any:
        value = self._values(kind, 1)[0]
        # The shortest decimal that is the same fp32: 1e-05 in place of 9.999999747378752e-06.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _list(self) -> list[Any]:
        kind, count = self._number("<I"), self.count("items", self._items_left)
        self._items_left -= count
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._texts(count, self._end)
        if kind == GGUFValueType.ARRAY:
            raise self._error("has lists within a list")
        if kind not in _NUMBERS:
            raise self._error(f"has the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist()

    def _texts(self, count: int, most_bytes: int) -> list[str]:
        read, left, texts = self._file.read, self._end - self._file.tell(), []
        try:
            for _ in range(count):
                length = int.from_bytes(read(8), "little")
                left -= 8 + length
                if left < 0 or length > most_bytes:
                    raise self._error("is longer than there is room for")
                texts.append(read(length).decode())
        except UnicodeDecodeError:
            raise self._error("has text that is not UTF-8") from None
        return texts

    def _number(self, code: str) -> int:
        return struct.unpack(code, self._bytes(struct.calcsize(code)))[0]

    def _bytes(self, count: int) -> bytes:
        if self._file.tell() + count > self._end or len(data := self._file.read(count)) < count:
            raise self._error("is longer than there is room for")
        return data

    def _error(self, fault: str) -> InputError:
        return _damaged(self._path, f"{self._reading} {fault}")


def _read_into(array: Array, file: Any) -> Array:
    if file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:
        raise InputError("the file was cut while it was in use. Fetch it again.")
    return array


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Restore it.") from None


def _damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path} is damaged or cut short: {fault}. Fetch it again.")
