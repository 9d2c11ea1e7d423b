"""RWKV-7 as a torch module for a user's own code."""

import os
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.loading import open_model
from unified_trainer.models import RWKV7Config
from unified_trainer.models.forward import ModelCache
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.layers.model import LanguageModel


class RWKV7(LanguageModel):
    """The official RWKV-7. Make one with `from_file`; `model(tokens)` then gives logits."""

    def __init__(self, config: RWKV7Config) -> None:
        super().__init__(config.architecture())

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, ema: bool = False) -> Self:
        """Load a `.pth` or safetensors file, a run or a checkpoint: in fp32, on the CPU, in eval mode."""
        saved = open_model(path, hub=False)
        if saved.config.type != "rwkv7":
            raise InputError(f"{saved.path} is {saved.config.type}. Name an RWKV-7 model.")
        return cls._with_weights(saved.config, dict(saved.weights(ema=ema)))

    @classmethod
    def _with_weights(cls, config: RWKV7Config, weights: Mapping[str, Array]) -> Self:
        with torch.device("meta"):
            model = cls(config)
        tensors = {name: torch.from_numpy(x.astype("float32", copy=False)) for name, x in weights.items()}
        model.load_state_dict(tensors, assign=True)
        return model.eval()

    def forward(self, tokens: Tensor | Mapping[str, Tensor], cache: ModelCache | None = None) -> Tensor:
        """Return the logits after each of the [rows, tokens] ids.

        A mapping gives them as `input_ids`. Wherever its `segment_ids` change, the state starts anew.
        """
        batch = tokens if isinstance(tokens, Mapping) else {"input_ids": tokens}
        input_ids, segment_ids = batch["input_ids"], batch.get("segment_ids")
        if input_ids.ndim != 2 or (segment_ids is not None and segment_ids.shape != input_ids.shape):
            raise ValueError(
                f"The ids are {list(input_ids.shape)}. Give them, and any segment ids, as [rows, tokens]."
            )
        device = input_ids.device.type
        autocast_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if torch.float16 in (self.norm_and_head()[1].weight.dtype, autocast_dtype):
            raise ValueError("RWKV-7's projections can exceed the range of fp16. Use bf16 or fp32.")
        return super().forward(batch, cache)
