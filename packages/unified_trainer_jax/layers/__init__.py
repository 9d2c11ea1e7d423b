"""The built-in models. Their modules have the upstream's names."""

import jax.numpy as jnp
from flax import nnx

from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import GPT2Config, LlamaConfig, ModelConfig
from unified_trainer_jax.layers.base import LanguageModel, Linear
from unified_trainer_jax.layers.gpt2 import GPT2
from unified_trainer_jax.layers.llama import Llama
from unified_trainer_jax.layers.rwkv7 import RWKV7

_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}
_FAMILIES = {"llama": Llama, "gpt2": GPT2, "rwkv7": RWKV7}


def build_model(config: ModelConfig, recipe: Recipe) -> LanguageModel:
    """An abstract module, which allocates nothing."""

    def build() -> LanguageModel:
        model = _FAMILIES[config.type](config, _DTYPES[recipe.precision], nnx.Rngs(0))
        model.checkpoints_blocks = recipe.activation_checkpointing
        if config.lora:
            _freeze(model, config)
        return model

    return nnx.eval_shape(build)


def _freeze(model: LanguageModel, config: LlamaConfig | GPT2Config) -> None:
    assert config.lora is not None
    adapted, dtype = config.lora.choose(config.linear_layers()), _DTYPES.get(config.frozen_dtype, jnp.float32)
    for path, layer in list(nnx.iter_modules(model)):
        for name, weight in list(vars(layer).items()):
            if isinstance(weight, nnx.Param):
                value = weight[...].astype(dtype if weight.ndim == 2 else jnp.float32)
                setattr(layer, name, nnx.Param(value, trainable=False))
        if isinstance(layer, Linear):
            layer.is_frozen = True
            if ".".join(map(str, path)) in adapted:
                layer.adapt(config.lora)
