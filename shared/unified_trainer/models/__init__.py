"""Each model family's settings, parameter names and shapes, and initial values."""

from unified_trainer.models.custom import CustomConfig
from unified_trainer.models.gpt2 import GPT2Config
from unified_trainer.models.llama import LlamaConfig
from unified_trainer.models.rwkv7 import RWKV7Config
from unified_trainer.models.transformers import TransformersConfig

ModelConfig = LlamaConfig | GPT2Config | RWKV7Config
"""The built-in models."""
TextModelConfig = ModelConfig | TransformersConfig
"""Those that `eval`, `generate` and `export` take."""
AnyModelConfig = TextModelConfig | CustomConfig
DEFAULT_TYPE = "llama"

__all__ = [
    "DEFAULT_TYPE",
    "AnyModelConfig",
    "CustomConfig",
    "GPT2Config",
    "LlamaConfig",
    "ModelConfig",
    "RWKV7Config",
    "TextModelConfig",
    "TransformersConfig",
]
