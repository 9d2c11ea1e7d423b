"""Writes a saved model in another library's format."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from unified_trainer.jobs.export_types import check_disk, chosen_type, exact_type
from unified_trainer.jobs.model_loading import open_for_command
from unified_trainer.model_io.export import Export, Exporter, GgufExporter
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.rwkv_file import rwkv_exporter
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.errors import InputError, suggest, write_failure
from unified_trainer.utils.files import atomic_file, atomic_folder, write_atomically

log = logging.getLogger(__name__)

_FORMATS = ("hf", "peft", "mlx", "gguf", "rwkv")
_ADAPTER_FORMATS = ("peft", "mlx")
_FILE_FORMATS = ("gguf", "rwkv")
_GGUF = Plugin[GgufExporter]("export_gguf", "hf")


def export(
    model: Path,
    out: Path,
    *,
    format: str | None = None,
    dtype: str = "auto",
    adapter: bool = False,
    ema: bool = False,
    options: LoadOptions | None = None,
) -> Path:
    """Write `out`, atomically, and return the checkpoint or file that it was made from."""
    format = _checked_format(format, out)
    chosen = chosen_type(dtype, format, adapter_only=adapter)
    if out.exists() and (format in _FILE_FORMATS or not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} exists already, and an export never overwrites. Remove it, or give a new name."
        )
    saved = open_for_command(model, options)
    _check_model(saved, format, adapter_only=adapter)
    saved.stored_tensors(ema=ema)  # What is missing or damaged is refused before a folder is made.
    is_adapter = adapter or format in _ADAPTER_FORMATS
    job = Export(saved, out, chosen or exact_type(saved, format), ema, adapter)
    try:
        write = _exporter(job, format)
        check_disk(job, is_adapter=is_adapter)
        with _parent_folders(out):
            write()
    except (OSError, SafetensorError) as error:
        raise write_failure(out, error) from error
    return saved.path


def _checked_format(format: str | None, out: Path) -> str:
    is_gguf = out.suffix.lower() == ".gguf"
    format = format or ("gguf" if is_gguf else "hf")
    if format not in _FORMATS:
        raise InputError(f"`--format` is {format!r}, which this version lacks. {suggest(format, _FORMATS)}")
    if format == "gguf" and not is_gguf:
        raise InputError(
            f"OUT is {out}, but `--format gguf` writes one file, whose name ends in .gguf. Name "
            f"{out / 'model.gguf'}, for example."
        )
    return format


def _check_model(saved: SavedModel, format: str, *, adapter_only: bool) -> None:
    config = saved.config
    if (format == "rwkv") != (config.export_format == "rwkv"):
        raise InputError(
            f"`--format` is {format}, but {saved.path} is {config.type}. "
            f"Use `--format {config.export_format}`."
        )
    if format in _ADAPTER_FORMATS and not config.lora:
        raise InputError(
            f"`--format` is {format}, but {saved.path} was not trained with LoRA. Use `--format hf`."
        )
    if adapter_only and not config.lora:
        raise InputError(f"`--adapter` is set, but {saved.path} was not trained with LoRA. Leave it out.")
    if adapter_only and format not in ("gguf", *_ADAPTER_FORMATS):
        raise InputError(
            f"`--adapter` is set, but `--format {format}` is a whole model. Use `--format peft`, mlx or gguf."
        )


def _exporter(job: Export, format: str) -> Callable[[], None]:
    """Return the function that writes the export. One that cannot be had is refused here."""
    if format == "gguf":
        return partial(_write_gguf, _GGUF.load("`export`"), job)
    if format == "rwkv":
        exporter, atomic = rwkv_exporter(job), atomic_file
    else:
        exporter, atomic = Plugin[Exporter](f"export_{format}", "hf").load("`export`"), atomic_folder

    def write() -> None:
        with atomic(job.out.resolve()) as scratch:
            exporter(scratch, job)

    return write


def _write_gguf(exporter: GgufExporter, job: Export) -> None:
    with atomic_file(job.out.resolve()) as scratch:
        text = exporter(scratch, job)
        numbered = (f"{job.out.stem}.{number}.Modelfile" for number in itertools.count(2))
        names = itertools.chain(["Modelfile", f"{job.out.stem}.Modelfile"], numbered)
        modelfile = next(path for path in map(job.out.with_name, names) if not os.path.lexists(path))
        write_atomically(modelfile, text)
    log.info("Wrote %s for Ollama.", modelfile)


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
