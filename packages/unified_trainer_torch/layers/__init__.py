"""The built-in models. Their modules have the upstream's names."""

import torch

from unified_trainer.models import GPT2Config, LlamaConfig, ModelConfig, RWKV7Config
from unified_trainer_torch.device import DTYPES
from unified_trainer_torch.frozen import freeze
from unified_trainer_torch.language_model import LanguageModel
from unified_trainer_torch.layers.gpt2 import GPT2
from unified_trainer_torch.layers.llama import Llama
from unified_trainer_torch.rwkv.model import RWKV7


def build_model(config: ModelConfig) -> LanguageModel:
    """On the meta device, so nothing is allocated yet."""
    with torch.device("meta"):
        match config:
            case LlamaConfig():
                model: LanguageModel = Llama(config)
            case GPT2Config():
                model = GPT2(config)
            case RWKV7Config():
                model = RWKV7(config)
        if config.lora:
            adapted = config.lora.choose(config.linear_layers())
            freeze(model, config.lora, adapted, DTYPES.get(config.frozen_dtype, torch.float32))
    return model
