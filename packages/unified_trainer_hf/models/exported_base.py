"""The base that an exported adapter names: the original, or a copy that computes as it did in training."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from unified_trainer.model_io.export import OWN_BASE, Export
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.model_io.loading import CheckpointModel, LoadOptions
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import TextModelConfig
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.memory import in_units
from unified_trainer_hf.models.adapter_folder import FINGERPRINT, QUANTIZATION, Rounding
from unified_trainer_hf.models.files import ModelFiles
from unified_trainer_hf.models.pretrained import PretrainedModel, open_pretrained

log = logging.getLogger("unified_trainer.hf")


@dataclass(frozen=True)
class NamedBase:
    saved: SavedModel
    name: str
    """Its Hub name, or its path once the export is in place."""
    metadata: dict[str, str]
    """What the adapter's file keeps, by which we open it on that base again."""


def common_obstacle(model: TextModelConfig, base: SavedModel, library: str) -> str | None:
    """Return how a base differs from the one in training, in a way that holds for any library."""
    if settings := model.quantization:
        return (
            f"The adapter was trained on {base.path} rounded to {settings.bits} bits, in groups of "
            f"{settings.group_size}, but that model is not rounded."
        )
    if isinstance(base, PretrainedModel):
        return None
    kind = "a run" if isinstance(base, CheckpointModel) else "a GGUF file"
    return f"The adapter's base, {base.path}, is {kind}, which {library} does not read as it is."


def named_base(folder: Path, job: Export, obstacle: str | None, write: Callable[[Path], None]) -> NamedBase:
    """Return the base to name. Given an obstacle to the original, `write` fills a folder with a copy."""
    base, model = job.saved.base, job.saved.config
    assert base is not None
    if obstacle and not job.adapter_only:
        (copy := folder / OWN_BASE).mkdir()
        write(copy)
        name = (job.out.resolve() / OWN_BASE).as_posix()
        size = in_units(sum(file.stat().st_size for file in copy.iterdir()))
        message = "%s So the adapter names %s, a copy as it was trained, of %s. `--adapter` leaves that out."
        log.warning(message, obstacle, name, size)
        trust_code = model.type == "transformers" and model.trust_code
        options = LoadOptions(in_transformers=model.type == "transformers", trust_code=trust_code)
        base = open_pretrained(ModelFiles.open(copy, None), options)
        return NamedBase(base, name, {FINGERPRINT: base.fingerprint})
    if obstacle:
        message = (
            "%s With `--adapter`, it names that base all the same. Without, the export has the right one."
        )
        log.warning(message, obstacle)
    metadata = {FINGERPRINT: base.fingerprint}
    if model.quantization:
        metadata[QUANTIZATION] = Rounding(
            settings=model.quantization, in_transformers=model.type == "transformers"
        ).model_dump_json()
    return NamedBase(base, (base.path if base.commit else base.path.resolve()).as_posix(), metadata)


def check_same_settings(model: TextModelConfig, base: SavedModel, library: str) -> None:
    brought = ("vocab_size", "tie_embeddings", "untie_head")  # The adapter brings these.
    if name := FrozenBase(base, model).changed_field(besides=brought):
        own, theirs = (one.model_dump()[name] for one in (model, base.config))
        raise InputError(
            f"The adapter was trained with `model.{name}`: {own}, but {base.path} has {theirs}, which "
            f"{library} would use. Use `--format hf`."
        )
