"""Writes a saved model in another library's format."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from unified_trainer.jobs.export.cost import cost_of_rounding
from unified_trainer.jobs.export.types import check_disk, chosen_type, exact_type
from unified_trainer.jobs.export.verify import consumers_for, verification
from unified_trainer.jobs.model_loading import open_for_command
from unified_trainer.model_io.consumer import CONSUMERS
from unified_trainer.model_io.export import ADAPTER_FORMATS, SHORT_DTYPES, Export, Exporter, GgufExporter
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.model_io.rwkv_file import rwkv_exporter
from unified_trainer.model_io.rwkv_package import describe_rwkv_file
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.model_io.tensor_file import SUFFIXES
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.errors import InputError, suggest, write_failure
from unified_trainer.utils.files import atomic_file, atomic_folder, write_atomically

log = logging.getLogger(__name__)

_FORMATS = ("hf", "peft", "mlx", "gguf", "rwkv")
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
    verify: bool = False,
    say: Callable[[str], None] = log.info,
) -> Path:
    """Write `out`, atomically, and return the checkpoint or file that it was made from.

    `say` gets each line of the result. With `verify`, an `out` that exists is checked and not written.
    """
    if exists := verify and out.exists() and not _is_empty_folder(out):
        format, dtype, adapter = _as_written(out, format, dtype, adapter)
    format = _checked_format(format, out)
    chosen = chosen_type(dtype, format, adapter_only=adapter, writes=not exists)
    if not exists and out.exists() and (format in _FILE_FORMATS or not _is_empty_folder(out)):
        raise InputError(
            f"{out} exists already, and an export never overwrites. Remove it, or give a new name."
        )
    saved = open_for_command(model, options)
    _check_model(saved, format, adapter_only=adapter)
    saved.stored_tensors(ema=ema)  # What is missing or damaged is refused before a folder is made.
    trust_code = bool(options and options.trust_code)
    job = Export(saved, out, chosen or exact_type(saved, format), ema, adapter, format, trust_code)
    consumers = consumers_for(job) if verify else []
    if exists:
        say(f"{out} exists already, so it is only verified, and nothing is written.")
    else:
        _write(job)
        say(f"Exported {saved.path} to {out}")
    for line in itertools.chain(cost_of_rounding(job), verification(job, consumers) if verify else ()):
        say(line)
    return saved.path


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _as_written(out: Path, format: str | None, dtype: str, adapter: bool) -> tuple[str, str, bool]:
    """Return the format, the type and `--adapter` of an export, and refuse options that say otherwise."""
    is_rwkv = out.is_file() and out.suffix in SUFFIXES
    found = describe_rwkv_file(out) if is_rwkv else CONSUMERS.load("`--verify`").describe(out)
    chosen = chosen_type(dtype, found.format, adapter_only=False, writes=False)
    if format not in (None, found.format) or chosen not in (None, found.dtype) or adapter > found.is_adapter:
        kind = "an adapter" if found.is_adapter else "a whole model"
        raise InputError(
            f"{out} exists already, as {kind} in the format {found.format} and the type "
            f"{SHORT_DTYPES.get(found.dtype, found.dtype)}. Give a new name, or drop the other options."
        )
    return found.format, found.dtype, adapter or (found.is_adapter and found.format in _FILE_FORMATS)


def _checked_format(format: str | None, out: Path) -> str:
    is_gguf = out.suffix.lower() == ".gguf"
    format = format or ("gguf" if is_gguf else "rwkv" if out.suffix == ".pth" else "hf")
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
    if format == "rwkv":
        if adapter_only and (config.lora or not config.has_adapter):
            raise InputError(
                f"`--adapter` writes the states of `model.state_tuning` alone, but {saved.path} "
                f"{'has LoRA, which is always merged' if config.lora else 'is a whole model'}. Leave it out."
            )
        return
    if format in ADAPTER_FORMATS and not config.lora:
        raise InputError(
            f"`--format` is {format}, but {saved.path} was not trained with LoRA. Use `--format hf`."
        )
    if adapter_only and not config.lora:
        raise InputError(f"`--adapter` is set, but {saved.path} was not trained with LoRA. Leave it out.")
    if adapter_only and format not in ("gguf", *ADAPTER_FORMATS):
        raise InputError(
            f"`--adapter` is set, but `--format {format}` is a whole model. Use `--format peft`, mlx or gguf."
        )


def _write(job: Export) -> None:
    atomic = atomic_file if job.format in _FILE_FORMATS else atomic_folder
    try:
        exporter = _exporter(job)
        check_disk(job, is_adapter=job.is_adapter)
        with _parent_folders(job.out), atomic(job.out.resolve()) as scratch:
            exporter(scratch, job)
    except (OSError, SafetensorError) as error:
        raise write_failure(job.out, error) from error


def _exporter(job: Export) -> Exporter:
    if job.format == "rwkv":
        return rwkv_exporter(job)
    if job.format == "gguf":
        return partial(_write_gguf, _GGUF.load("`export`"))
    return Plugin[Exporter](f"export_{job.format}", "hf").load("`export`")


def _write_gguf(exporter: GgufExporter, scratch: Path, job: Export) -> None:
    """Write the file, and its Modelfile under the first name that is free."""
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
