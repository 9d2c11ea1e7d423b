"""Writes a GGUF file, a tensor at a time and in any order."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFWriter, quants

from unified_trainer.engine.layout import Shape
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.saved_model import Tensors
from unified_trainer.models.packed import row_chunks
from unified_trainer.utils.dtypes import numpy_dtype
from unified_trainer_hf.gguf.blocks import DENSE_TYPES
from unified_trainer_hf.gguf.tokenizer import write_metadata

FLOAT_TYPES = {dtype: kind for kind, dtype in DENSE_TYPES.items()}
_LARGEST_IN_BLOCKS = 8 * float(np.finfo(np.float16).max)
"""The scale of a block is in fp16, and at most an eighth of its largest weight."""


class Entry(NamedTuple):
    shape: Shape
    type: GGMLQuantizationType

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size


def write_file(
    path: Path, job: Export, metadata: Mapping[str, Any], entries: Mapping[str, Entry], tensors: Tensors
) -> None:
    """Write the header, and then each tensor at its place. `job` words the refusal of a bad one."""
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


def _write_header(path: Path, name: str, metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> None:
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
