"""`export --format hf`: a folder for `from_pretrained`. For a built-in model, it needs no Transformers."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import safe_open

from unified_trainer.checkpoint.folder import save_tensors
from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.export import Export
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.model_io.saved_model import Tensors
from unified_trainer.model_io.transformers_model import transformers_plugin
from unified_trainer.models import TextModelConfig
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.source_files import write_files
from unified_trainer_hf.export_files import model_files
from unified_trainer_hf.json_files import read_json
from unified_trainer_hf.model_card import model_card
from unified_trainer_hf.models.settings import is_wrapped
from unified_trainer_hf.models.tensor_names import TensorNames

SHARD_BYTES = 2**32
"""The most bytes in one safetensors file. Only one shard is in memory at a time."""


def write_folder(folder: Path, job: Export, frozen_by: TextModelConfig | None = None) -> None:
    """Write the whole model. Given `frozen_by`, it has the values with which that adapter's run computed."""
    saved, model = job.saved, job.saved.config
    files = model_files(saved, job.dtype)
    if isinstance(model, DecoderConfig):
        naming = published_names if model.pretrained or not saved.run else TensorNames.published
        names = naming(model, is_wrapped=is_wrapped(read_json(files, "config.json")))
        weights = FrozenBase(saved, frozen_by).dense_tensors() if frozen_by else saved.weights(ema=job.ema)
        parts = (part for name, tensor in job.converted(weights) for part in names.stored[name].parts(tensor))
        write_shards(folder, parts)
    else:
        transformers_plugin().save_merged(folder, job, frozen_by)
    _add_unused_tensors(folder, job)
    write_files(folder, {**files, "README.md": model_card(job)})


def published_names(model: DecoderConfig, *, is_wrapped: bool) -> TensorNames:
    """Return the names that a pretrained model has, which for a tied GPT-2 lack the body's."""
    names = TensorNames.published(model, is_wrapped=is_wrapped)
    is_bare = model.hf_format.published_without_head and model.architecture().head is None
    return replace(names, body="") if is_bare else names


def write_shards(folder: Path, tensors: Tensors, format: str = "pt") -> None:
    shard: dict[str, Array] = {}
    written: list[Path] = []

    def flush() -> None:
        written.append(folder / str(len(written)))
        save_tensors(written[-1], shard, {"format": format})
        shard.clear()

    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            flush()
        shard[name] = tensor
    flush()
    _name_shards(folder, written)


def _add_unused_tensors(folder: Path, job: Export) -> None:
    """Add a shard with those tensors of the base that training did not load, such as an image encoder's."""
    shards = sorted(folder.glob("model*.safetensors"))
    written = {name for shard in shards for name in _names_in(shard)}
    unused = {name: tensor for name, tensor in job.saved.unused_tensors().items() if name not in written}
    if unused:
        # Those with infinities, such as the bounds of Gemma 4's clipped layers, stay as they are.
        floats = ((name, x) for name, x in unused.items() if "float" in x.dtype.name and np.isfinite(x).all())
        save_tensors(folder / "unused", unused | dict(job.converted(floats)))
        _name_shards(folder, [*shards, folder / "unused"])


def _name_shards(folder: Path, shards: list[Path]) -> None:
    """Give the files the names that Transformers looks for, and an index if there are several."""
    if len(shards) == 1:
        shards[0].rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    size = sum(map(_tensor_bytes, shards))
    for number, shard in enumerate(shards, 1):
        named = shard.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(_names_in(named), named.name)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _tensor_bytes(shard: Path) -> int:
    """Return a file's size without its header, whose length is in the first 8 bytes."""
    return shard.stat().st_size - 8 - int(np.fromfile(shard, "<u8", 1)[0])


def _names_in(shard: Path) -> list[str]:
    with safe_open(shard, "numpy") as file:
        return file.keys()
