"""The built-in models. Their modules have Transformers' names."""

import mlx.core as mx

from unified_trainer.models import GPT2Config, LlamaConfig, ModelConfig
from unified_trainer_mlx.models.decoder import Decoder
from unified_trainer_mlx.models.gpt2 import GPT2
from unified_trainer_mlx.models.llama import Llama


def build_model(config: ModelConfig, dtype: mx.Dtype) -> Decoder:
    """Its linear layers compute in `dtype`. MLX is lazy, so its own initial values are never computed."""
    match config:
        case LlamaConfig():
            return Llama(config, dtype)
        case GPT2Config():
            return GPT2(config, dtype)
