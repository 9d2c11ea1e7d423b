"""Each model family's settings, parameter names and shapes, and initial values."""

from unified_trainer.models.gpt2 import GPT2Config
from unified_trainer.models.llama import LlamaConfig

ModelConfig = LlamaConfig | GPT2Config

__all__ = ["GPT2Config", "LlamaConfig", "ModelConfig"]
