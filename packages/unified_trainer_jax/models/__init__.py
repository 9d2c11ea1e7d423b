"""The built-in models. Their modules have the upstream's names."""

from flax import nnx
from jax.typing import DTypeLike

from unified_trainer.models import GPT2Config, LlamaConfig, ModelConfig, RWKV7Config
from unified_trainer_jax.models.base import LanguageModel
from unified_trainer_jax.models.gpt2 import GPT2
from unified_trainer_jax.models.llama import Llama
from unified_trainer_jax.models.rwkv7 import RWKV7


def build_model(config: ModelConfig, dtype: DTypeLike) -> LanguageModel:
    """An abstract module, which allocates nothing. Its linear layers compute in `dtype`."""
    match config:
        case LlamaConfig():
            return nnx.eval_shape(lambda: Llama(config, dtype, nnx.Rngs(0)))
        case GPT2Config():
            return nnx.eval_shape(lambda: GPT2(config, dtype, nnx.Rngs(0)))
        case RWKV7Config():
            return nnx.eval_shape(lambda: RWKV7(config, dtype, nnx.Rngs(0)))
