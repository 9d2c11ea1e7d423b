"""Works out the settings and the tensors that a saved model has in a GGUF file."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models.family import DecoderConfig
from unified_trainer.utils.errors import InputError
from unified_trainer_hf.gguf.architecture import Architecture
from unified_trainer_hf.gguf.families import architecture_of
from unified_trainer_hf.gguf.placement import Placement
from unified_trainer_hf.gguf.rope import SOURCE_OF_DIVISORS, StoredRope
from unified_trainer_hf.gguf.settings import Unwritable


@dataclass(frozen=True)
class Layout:
    architecture: Architecture
    model: DecoderConfig
    """The model with the tensors that the file has."""
    settings: dict[str, Any]
    rope: StoredRope

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        """Refuse a model that llama.cpp lacks, or would not compute as we do."""
        model = saved.config
        if not (isinstance(model, DecoderConfig) and (architecture := architecture_of(model))):
            raise InputError(
                f"`--format` is gguf, but {saved.path} has `model.type: {model.type}`, and only the built-in "
                f"transformers are written so. Use `--format {model.export_format}`, and convert that with "
                "llama.cpp's own script."
            )
        try:
            architecture.check(nearest := architecture.nearest(model))
            stored = architecture.as_stored(nearest)
            return cls(architecture, stored, architecture.write(stored), architecture.stored_rope(stored))
        except Unwritable as error:
            value: Any = model.model_dump(mode="json")
            for part in error.field.split("."):
                value = value[part]
            raise InputError(
                f"`--format` is gguf, but {saved.path} has `model.{error.field}: {str(value).lower()}`. "
                f"llama.cpp {error.instead}, so it cannot compute this model. Train with what it has, or "
                "use `--format hf`."
            ) from None

    @cached_property
    def placements(self) -> dict[str, Placement]:
        return self.architecture.placements(self.model)

    def metadata(self) -> dict[str, Any]:
        name, source = self.architecture.name, self.rope.source
        metadata = {"general.architecture": name} | {f"{name}.{key}": x for key, x in self.settings.items()}
        return metadata | (
            {SOURCE_OF_DIVISORS: source.model_dump_json(exclude_defaults=True)} if source else {}
        )
