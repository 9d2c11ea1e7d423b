"""What only the Transformers library can do for a `model.type: transformers`. It needs torch."""

from pathlib import Path
from typing import Any, Protocol

from unified_trainer.model_io.export import Export
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models import TextModelConfig
from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.outline import Outline
from unified_trainer.plugins.optional import Plugin


class Outlined(Protocol):
    """The engine of such a model. It knows what a built-in model's settings would tell."""

    outline: Outline
    adapter_plan: AdapterPlan | None


class TransformersPlugin(Protocol):
    def read_config(self, saved: SavedModel, trust_code: bool) -> Any:
        """Return the model's `PretrainedConfig`."""

    def auto_class_name(self, saved: SavedModel, trust_code: bool) -> str:
        """Return the name of the `AutoModel` class that builds the model as it is trained."""

    def read_outline(self, saved: SavedModel, trust_code: bool) -> Outline:
        """Return the outline of a whole model, without reading its weights."""

    def save_merged(self, folder: Path, job: Export, frozen_by: TextModelConfig | None = None) -> None:
        """Save the model with `save_pretrained`, with any adapter merged in.

        Given `frozen_by`, it is the base of a run with those settings, and is rounded as it was there.
        """


def transformers_plugin() -> TransformersPlugin:
    return Plugin[TransformersPlugin]("transformers", extra="torch,hf").load("`model.type: transformers`")
