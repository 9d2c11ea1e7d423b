"""Writes a saved model in another library's format."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from unified_trainer.checkpoint.model import GENERATION_CONFIG, SavedModel, Tensors
from unified_trainer.checkpoint.rwkv_file import check_writable, write_rwkv_file
from unified_trainer.checkpoint.saved_model import CheckpointModel, Opening
from unified_trainer.data.turns import with_stop_ids
from unified_trainer.disk import whole_file, whole_folder
from unified_trainer.dtypes import PRECISIONS, numpy_dtype
from unified_trainer.errors import InputError, suggest, write_failure
from unified_trainer.jobs.opening import open_for_command, tokenizer_of

log = logging.getLogger(__name__)

_DTYPES = PRECISIONS | {name: name for name in PRECISIONS.values()}


@dataclass(frozen=True)
class Export:
    """What is to be written."""

    saved: SavedModel
    dtype: str
    """By NumPy's name."""
    ema: bool

    def converted(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            with np.errstate(over="ignore"):
                converted = tensor.astype(numpy_dtype(self.dtype), copy=False)
            if self.dtype == "float16" and (np.isinf(converted) & np.isfinite(tensor)).any():
                raise InputError(f"`--dtype`: {name} has values too large for fp16. Use bf16 or fp32.")
            yield name, converted

    def texts(self) -> dict[str, str]:
        """The tokenizer, the chat template, the stop tokens, and whatever else came with the model."""
        if isinstance(saved := self.saved, CheckpointModel):
            return saved.texts() | saved.checkpoint.tokenizer_files()
        texts = saved.texts()
        if saved.tokenizer:
            tokenizer = tokenizer_of(saved)
            texts[GENERATION_CONFIG] = with_stop_ids(texts.get(GENERATION_CONFIG), tokenizer.end_of_document)
            texts |= tokenizer.files(None) | (
                {"chat_template.jinja": tokenizer.chat_template} if tokenizer.chat_template else {}
            )
        return texts


Exporter = Callable[[Path, Export], None]
"""What a package registers under `unified_trainer.exporters`: it fills an empty folder."""


def export(
    model: Path, out: Path, *, format: str, dtype: str = "auto", ema: bool = False, how: Opening | None = None
) -> Path:
    """Write `out`, whole or not at all. Returns the checkpoint or file that it was made from."""
    exporters = entry_points(group="unified_trainer.exporters")
    if format not in (formats := [*sorted(exporters.names), "rwkv"]):
        raise InputError(f"`--format` is {format!r}, which this version lacks. {suggest(format, formats)}")
    if dtype not in (dtypes := ["auto", *_DTYPES]):
        raise InputError(f"`--dtype` is {dtype!r}. {suggest(dtype, dtypes)}")
    if out.exists() and (format == "rwkv" or not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} exists already, and an export never overwrites. Remove it, or give a new name."
        )
    saved = open_for_command(model, how)
    config = saved.config
    if (format == "rwkv") != (config.type == "rwkv7"):
        fitting = "rwkv" if config.type == "rwkv7" else "hf"
        raise InputError(
            f"`--format` is {format}, but {saved.path} is {config.type}. Use `--format {fitting}`."
        )
    if format == "peft" and not config.lora:
        raise InputError(
            f"`--format` is peft, but {saved.path} was not trained with LoRA. Use `--format hf`."
        )
    saved.own_tensors(ema=ema)  # What is missing or damaged is refused before a folder is made.
    if dtype == "auto":
        dtype = saved.original_dtype if format == "hf" else "fp32"
        if dtype != "fp32" and (saved.run or saved.is_adapter):
            log.warning("The weights are rounded to the base's %s. `--dtype fp32` keeps them exact.", dtype)
    job = Export(saved, _DTYPES[dtype], ema)
    try:
        if config.type == "rwkv7":
            check_writable(out, config, "OUT")
            weights = dict(job.converted(saved.weights(ema=ema)))
            out.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(out) as file:
                write_rwkv_file(file, out.suffix, config, weights)
        else:
            write: Exporter = exporters[format].load()
            with whole_folder(out.resolve()) as folder:
                write(folder, job)
    except (OSError, SafetensorError) as error:
        raise write_failure(out, error) from error
    return saved.path
