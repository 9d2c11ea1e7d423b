"""Describes each model as plain data: its settings, its blocks, its parameters and their initial values."""

from typing import get_args

from unified_trainer.models.custom import CustomConfig
from unified_trainer.models.families import DEFAULT_TYPE, ModelConfig, RWKV7Config
from unified_trainer.models.transformers import TransformersConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    family.model_fields["type"].default: family for family in get_args(ModelConfig)
}
"""The settings class of each built-in family, by its `model.type`."""
TextModelConfig = ModelConfig | TransformersConfig
"""The models that `eval`, `generate` and `export` take."""
AnyModelConfig = TextModelConfig | CustomConfig

__all__ = [
    "DEFAULT_TYPE",
    "FAMILIES",
    "AnyModelConfig",
    "CustomConfig",
    "ModelConfig",
    "RWKV7Config",
    "TextModelConfig",
    "TransformersConfig",
]
