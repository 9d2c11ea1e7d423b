"""The built-in models. Their modules have the upstream's names."""

import mlx.core as mx

from unified_trainer.models import GPT2Config, LlamaConfig, ModelConfig, RWKV7Config
from unified_trainer_mlx.models.base import LanguageModel
from unified_trainer_mlx.models.gpt2 import GPT2
from unified_trainer_mlx.models.llama import Llama
from unified_trainer_mlx.models.rwkv7 import RWKV7


def build_model(config: ModelConfig, dtype: mx.Dtype) -> LanguageModel:
    """Its linear layers compute in `dtype`. MLX is lazy, so its own initial values are never computed."""
    match config:
        case LlamaConfig():
            return Llama(config, dtype)
        case GPT2Config():
            return GPT2(config, dtype)
        case RWKV7Config():
            return RWKV7(config, dtype)
