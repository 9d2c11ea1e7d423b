"""Writes a saved model in another library's format."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from unified_trainer.jobs.memory import in_units
from unified_trainer.jobs.model_loading import open_for_command
from unified_trainer.model_io.export import SHORT_DTYPES, Export, Exporter
from unified_trainer.model_io.loading import CheckpointModel, LoadOptions
from unified_trainer.model_io.rwkv_file import rwkv_exporter
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.dtypes import PRECISIONS, numpy_dtype
from unified_trainer.utils.errors import InputError, RunError, suggest, write_failure
from unified_trainer.utils.files import atomic_file, atomic_folder

log = logging.getLogger(__name__)

_DTYPES = PRECISIONS | {name: name for name in PRECISIONS.values()}
_FOLDER_FORMATS = {"hf": Plugin[Exporter]("export_hf", "hf"), "peft": Plugin[Exporter]("export_peft", "hf")}
_FILE_FORMATS = {"rwkv": rwkv_exporter}


def export(
    model: Path,
    out: Path,
    *,
    format: str,
    dtype: str = "auto",
    ema: bool = False,
    options: LoadOptions | None = None,
) -> Path:
    """Write `out`, atomically, and return the checkpoint or file that it was made from."""
    if format not in (formats := [*_FOLDER_FORMATS, *_FILE_FORMATS]):
        raise InputError(f"`--format` is {format!r}, which this version lacks. {suggest(format, formats)}")
    is_file = format in _FILE_FORMATS
    if dtype not in (dtypes := ["auto", *_DTYPES]):
        raise InputError(f"`--dtype` is {dtype!r}. {suggest(dtype, dtypes)}")
    if out.exists() and (is_file or not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} exists already, and an export never overwrites. Remove it, or give a new name."
        )
    saved = open_for_command(model, options)
    config = saved.config
    if is_file != (config.export_format in _FILE_FORMATS):
        raise InputError(
            f"`--format` is {format}, but {saved.path} is {config.type}. "
            f"Use `--format {config.export_format}`."
        )
    if format == "peft" and not config.lora:
        raise InputError(
            f"`--format` is peft, but {saved.path} was not trained with LoRA. Use `--format hf`."
        )
    saved.stored_tensors(ema=ema)  # What is missing or damaged is refused before a folder is made.
    job = Export(saved, out, _exact_dtype(saved, format) if dtype == "auto" else _DTYPES[dtype], ema)
    try:
        write = _FILE_FORMATS[format](job) if is_file else _FOLDER_FORMATS[format].load("`export`")
        _check_disk(job, format)
        with _parent_folders(out), (atomic_file if is_file else atomic_folder)(out.resolve()) as scratch:
            write(scratch, job)
    except (OSError, SafetensorError) as error:
        raise write_failure(out, error) from error
    return saved.path


def _exact_dtype(saved: SavedModel, format: str) -> str:
    """Return the narrowest dtype that rounds nothing. A LoRA merge is computed in fp32."""
    stored = {spec.dtype for spec in saved.stored_specs().values() if "float" in spec.dtype}
    is_copy = format == "hf" and not saved.is_adapter
    return stored.pop() if is_copy and stored in ({"bfloat16"}, {"float16"}) else "float32"


def _check_disk(job: Export, format: str) -> None:
    """Say how large the export will be, and refuse it if the disk has less room."""
    saved = job.saved
    specs = [*(saved.stored_specs() if format == "peft" else saved.specs()).values()]
    if format == "peft" and isinstance(saved.base, CheckpointModel):  # It is exported along.
        specs += saved.base.stored_specs().values()
    weights = sum(math.prod(spec.shape) for spec in specs) * numpy_dtype(job.dtype).itemsize
    size = weights + sum(map(len, saved.source_files().values()))
    halved = f"`--dtype bf16` takes {in_units(size - weights / 2)}, but rounds the weights."
    advice = f" {halved}" if job.dtype == "float32" else ""
    folder = next(parent for parent in job.out.resolve().parents if parent.exists())
    total, _, free = shutil.disk_usage(folder)
    if total and size > free:  # A mounted bucket may report no size at all.
        raise RunError(
            f"The export needs {in_units(size)} in {SHORT_DTYPES[job.dtype]}, but {folder} has "
            f"{in_units(free)} free. Free some space, or name a place on another disk.{advice}"
        )
    log.info("Writing %s in %s.%s", in_units(size), SHORT_DTYPES[job.dtype], advice)


@contextmanager
def _parent_folders(out: Path) -> Iterator[None]:
    """Make the folders above `out`, and remove them again if they stay empty."""
    missing = [folder for folder in out.resolve().parents if not folder.exists()]
    try:
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):
            for folder in missing:
                folder.rmdir()
