"""Writes a GGUF file, a tensor at a time and in any order."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import (
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    Keys,
    quants,
)

from unified_trainer.engine.layout import Shape
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.saved_model import Tensors
from unified_trainer.models.packed import row_chunks
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer_hf.gguf.blocks import DENSE_TYPES, byte_count
from unified_trainer_hf.gguf.tokenizer_kinds import STRIPPING_NAMES

FLOAT_TYPES = {dtype: kind for kind, dtype in DENSE_TYPES.items()}
_LARGEST_IN_BLOCKS = 8 * float(np.finfo(np.float16).max)
"""The scale of a block is in fp16, and at most an eighth of its largest weight."""


class TensorEntry(NamedTuple):
    shape: Shape
    type: GGMLQuantizationType

    @property
    def size(self) -> int:
        return byte_count(self.type, math.prod(self.shape))


def write_file(
    path: Path, job: Export, metadata: Mapping[str, Any], entries: Mapping[str, TensorEntry], tensors: Tensors
) -> None:
    """Write the header, and then each tensor at its place. One that is not finite is refused."""
    _write_header(path, job.out.stem, metadata, entries)
    starts, end = {}, _aligned(path.stat().st_size)
    for name, entry in entries.items():
        starts[name], end = end, _aligned(end + entry.size)
    with path.open("r+b") as file:
        for name, tensor in tensors:
            assert tensor.shape == entries[name].shape
            file.seek(starts.pop(name))
            file.writelines(_encoded(name, tensor, entries[name].type, job))
        assert not starts
        file.truncate(end)


def _write_header(
    path: Path, name: str, metadata: Mapping[str, Any], entries: Mapping[str, TensorEntry]
) -> None:
    others = dict(metadata)
    writer = GGUFWriter(path, others.pop("general.architecture"))
    try:
        writer.add_name(name)
        for key in [key for key, value in others.items() if isinstance(value, float)]:
            writer.add_float32(key, others.pop(key))
        write_metadata(writer, others)
        for tensor, entry in entries.items():
            writer.add_tensor_info(tensor, entry.shape, np.dtype(np.float32), entry.size, entry.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def write_metadata(writer: GGUFWriter, metadata: Mapping[str, Any]) -> None:
    """Add plain values to a file's metadata, with the types that llama.cpp wants.

    llama.cpp tokenizes by `general.name` too, so give the writer its name first: it may be changed.
    """
    others = dict(metadata)
    if own := writer.kv_data[0].pop(Keys.General.NAME, None):
        name, wanted = STRIPPING_NAMES.sub(r"\1 3", own.value), others.pop(Keys.General.NAME, None)
        writer.add_name(f"{name} ({wanted})" if wanted else name)
    for key, value in others.items():
        if isinstance(value, list):
            writer.add_array(key, value)  # Its first item decides: int32, float32 or text.
        elif type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))


def _aligned(size: int) -> int:
    return size + -size % GGUF_DEFAULT_ALIGNMENT


def _encoded(name: str, tensor: Array, kind: GGMLQuantizationType, job: Export) -> Iterable[bytes]:
    rows, dtype = tensor.reshape(-1, tensor.shape[-1]), numpy_dtype(DENSE_TYPES.get(kind, "float32"))
    for chunk in row_chunks(rows):
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.ascontiguousarray(rows[chunk], dtype)
            fits = np.isfinite(values) if kind in DENSE_TYPES else np.abs(values) < _LARGEST_IN_BLOCKS
            if not fits.all():
                raise job.not_finite(name, overflows=bool(np.isfinite(tensor).all()))
            data = values if kind in DENSE_TYPES else quants.quantize(values, kind)
        yield data.tobytes()
