"""The built-in models. Their modules have the upstream's names."""

import torch

from unified_trainer.models import GPT2Config, LlamaConfig, ModelConfig, RWKV7Config
from unified_trainer_torch.language_model import LanguageModel
from unified_trainer_torch.models.gpt2 import GPT2
from unified_trainer_torch.models.llama import Llama
from unified_trainer_torch.rwkv.model import RWKV7


def build_model(config: ModelConfig, device: torch.device) -> LanguageModel:
    """Its weights are allocated but hold no values yet."""
    with torch.device("meta"):
        match config:
            case LlamaConfig():
                model: LanguageModel = Llama(config)
            case GPT2Config():
                model = GPT2(config)
            case RWKV7Config():
                model = RWKV7(config)
    return model.to_empty(device=device)
