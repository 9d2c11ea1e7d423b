"""The type in which an export is written, and the room that this takes."""

import logging
import math
import shutil
from collections.abc import Iterable

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.model_io.export import BLOCK_TYPES, K_QUANTS, Export
from unified_trainer.model_io.loading import CheckpointModel
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.utils.dtypes import PRECISIONS, numpy_dtype
from unified_trainer.utils.errors import InputError, RunError, suggest
from unified_trainer.utils.memory import in_units

log = logging.getLogger(__name__)

_FLOATS = PRECISIONS | {name: name for name in PRECISIONS.values()} | {"f32": "float32", "f16": "float16"}
_QUANTIZED = BLOCK_TYPES | K_QUANTS


def chosen_type(dtype: str, format: str, *, adapter_only: bool, writes: bool) -> str | None:
    """Return `Export.dtype` for the user's `--dtype`, or None for `auto`."""
    name = dtype.lower()
    if name == "auto" or name in _FLOATS:
        return _FLOATS.get(name)
    if name not in _QUANTIZED:
        known = ["auto", *PRECISIONS, *(_QUANTIZED if format == "gguf" else ())]
        raise InputError(f"`--dtype` is {dtype!r}. {suggest(name, known)}")
    if format != "gguf":
        raise InputError(
            f"`--dtype` is {dtype}, a type of llama.cpp. Use `--format gguf`, or fp32, bf16 or fp16."
        )
    if adapter_only:
        raise InputError(f"`--dtype` is {dtype}, but an adapter is never quantized. Use fp32, bf16 or fp16.")
    if writes and name in K_QUANTS and not shutil.which("llama-quantize"):
        raise InputError(
            f"`--dtype` is {dtype}, which needs `llama-quantize` on the PATH. Install llama.cpp, or use "
            f"{' or '.join(BLOCK_TYPES)}."
        )
    return name


def exact_type(saved: SavedModel, format: str) -> str:
    """Return the narrowest dtype that rounds nothing. A LoRA merge is computed in fp32."""
    stored = {spec.dtype for spec in saved.stored_specs().values() if "float" in spec.dtype}
    is_copy = format in ("hf", "gguf") and not saved.is_adapter
    return stored.pop() if is_copy and stored in ({"bfloat16"}, {"float16"}) else "float32"


def check_disk(job: Export, *, is_adapter: bool) -> None:
    """Say how large the export will be, and refuse it if the disk has less room."""
    saved = job.saved
    specs = [*(saved.stored_specs() if is_adapter else saved.specs()).values()]
    if is_adapter and not job.adapter_only and isinstance(saved.base, CheckpointModel):
        specs += saved.base.stored_specs().values()  # It is exported along.
    weights = _bytes_of(specs, job.dtype)
    size = weights + sum(map(len, saved.source_files().values()))
    halved = f"`--dtype bf16` takes {in_units(size - weights / 2)}, but rounds the weights."
    advice = f" {halved}" if job.dtype == "float32" else ""
    needed = size
    if job.dtype in K_QUANTS:
        needed += (unrounded := _bytes_of(specs, "float32"))
        advice = f" `llama-quantize` makes it from a temporary file of up to {in_units(unrounded)}."
    folder = next(parent for parent in job.out.resolve().parents if parent.exists())
    total, _, free = shutil.disk_usage(folder)
    if total and needed > free:  # A mounted bucket may report no size at all.
        raise RunError(
            f"The export needs {in_units(needed)} in {job.type_name}, but {folder} has "
            f"{in_units(free)} free. Free some space, or name a place on another disk.{advice}"
        )
    log.info("Writing %s%s in %s.%s", "about " * job.is_quantized, in_units(size), job.type_name, advice)


def _bytes_of(specs: Iterable[TensorSpec], dtype: str) -> float:
    return sum(math.prod(spec.shape) * _bits(spec.shape, dtype) for spec in specs) / 8


def _bits(shape: tuple[int, ...], dtype: str) -> float:
    """Return the bits of one weight. llama.cpp's blocks hold 32 weights of a row, and a K-quant's 256."""
    if dtype not in _QUANTIZED:
        return 8 * numpy_dtype(dtype).itemsize
    if len(shape) < 2 or shape[-1] % 32:
        return 32
    return BLOCK_TYPES["q8_0"] if dtype in K_QUANTS and shape[-1] % 256 else _QUANTIZED[dtype]
