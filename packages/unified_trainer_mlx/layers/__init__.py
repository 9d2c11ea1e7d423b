"""The built-in models. Their modules have the upstream's names."""

import mlx.core as mx

from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_mlx.layers.base import LanguageModel, Linear
from unified_trainer_mlx.layers.gpt2 import GPT2
from unified_trainer_mlx.layers.llama import Llama
from unified_trainer_mlx.layers.rwkv7 import RWKV7

_DTYPES = {"fp32": mx.float32, "bf16": mx.bfloat16, "fp16": mx.float16}
_FAMILIES = {"llama": Llama, "gpt2": GPT2, "rwkv7": RWKV7}


def build_model(config: ModelConfig, recipe: Recipe) -> LanguageModel:
    """MLX is lazy, so its own initial values are never computed."""
    model = _FAMILIES[config.type](config, _DTYPES[recipe.precision])
    model.checkpoints_blocks = recipe.activation_checkpointing
    if config.lora:
        adapted, dtype = (
            config.lora.choose(config.linear_layers()),
            _DTYPES.get(config.frozen_dtype, mx.float32),
        )
        model.apply(lambda weight: weight.astype(dtype) if weight.ndim == 2 else weight).freeze()
        for name, layer in model.named_modules():
            if isinstance(layer, Linear):
                layer.is_frozen = True
                if name in adapted:
                    layer.adapt(config.lora)
    return model
