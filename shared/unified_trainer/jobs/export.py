"""Writes a saved model in another library's format. Only a `.pth` file needs a framework."""

from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.rwkv_file import check_writable, write_rwkv_file
from unified_trainer.checkpoint.saved_model import open_model
from unified_trainer.disk import whole_file, whole_folder
from unified_trainer.dtypes import numpy_dtype
from unified_trainer.engine.protocol import Array
from unified_trainer.errors import InputError, suggest, write_failure

Exporter = Callable[[Path, Checkpoint, Mapping[str, Array]], None]
"""What a package registers under `unified_trainer.exporters`: it fills an empty folder with these weights."""

_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), "float32"),
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("fp16", "float16"), "float16"),
}


def export(model: Path, out: Path, *, format: str, dtype: str = "fp32", ema: bool = False) -> Path:
    """Write `out`, whole or not at all. Returns the checkpoint or file that it was made from."""
    exporters = entry_points(group="unified_trainer.exporters")
    if format not in (formats := [*exporters.names, "rwkv"]):
        raise InputError(f"`--format` is {format!r}, which this version lacks. {suggest(format, formats)}")
    if dtype not in _DTYPES:
        raise InputError(f"`--dtype` is {dtype!r}. {suggest(dtype, _DTYPES)}")
    if out.exists() and (format == "rwkv" or not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} exists already, and an export never overwrites. Remove it, or give a new name."
        )
    saved = open_model(model)
    config = saved.config
    if (format == "rwkv") != (config.type == "rwkv7"):
        fitting = "rwkv" if config.type == "rwkv7" else "hf"
        raise InputError(
            f"`--format` is {format}, but {saved.path} is {config.type}. Use `--format {fitting}`."
        )
    weights = {name: _convert(name, tensor, dtype) for name, tensor in saved.weights(ema=ema)}
    try:
        if config.type == "rwkv7":
            check_writable(out, config, "OUT")
            out.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(out) as file:
                write_rwkv_file(file, out.suffix, config, weights)
        else:
            assert isinstance(saved.source, Checkpoint)
            write: Exporter = exporters[format].load()
            with whole_folder(out.resolve()) as folder:
                write(folder, saved.source, weights)
    except (OSError, SafetensorError) as error:
        raise write_failure(out, error) from error
    return saved.path


def _convert(name: str, tensor: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        converted = tensor.astype(numpy_dtype(_DTYPES[dtype]), copy=False)
    if (np.isinf(converted) & np.isfinite(tensor)).any():
        raise InputError(f"`--dtype`: {name} has values too large for {dtype}. Use bf16 or fp32.")
    return converted
