"""The built-in models. Their modules have Transformers' names."""

import torch

from unified_trainer.models import GPT2Config, LlamaConfig, ModelConfig
from unified_trainer_torch.models.decoder import Decoder
from unified_trainer_torch.models.gpt2 import GPT2
from unified_trainer_torch.models.llama import Llama


def build_model(config: ModelConfig, device: torch.device) -> Decoder:
    """Its weights are allocated but hold no values yet."""
    with torch.device("meta"):
        match config:
            case LlamaConfig():
                model: Decoder = Llama(config)
            case GPT2Config():
                model = GPT2(config)
    return model.to_empty(device=device)
