"""The engine for the built-in language models."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.engine.protocol import NO_TARGET, Array, Batch, LanguageEngine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_torch.device import best_device, to_device, to_host
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.language_model import LanguageModel
from unified_trainer_torch.models import build_model


def next_token_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    logits, labels = model(batch).flatten(0, 1), batch["labels"].flatten().long()
    total = F.cross_entropy(logits.float(), labels, ignore_index=NO_TARGET, reduction="sum")
    targets = (labels != NO_TARGET).sum()
    return total / targets.clamp(min=1), targets


class TorchLanguageEngine(TorchEngine, LanguageEngine):
    model: LanguageModel

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        super().__init__(build_model(config, best_device()), next_token_loss, recipe)

    def stages(self, batch: Batch) -> list[Array]:
        with self._inferring():
            return [to_host(output) for output in self.model.stages(self._on_device(batch))]

    def logits(self, input_ids: Array, cache: list[Any] | None = None) -> tuple[Array, list[Any]]:
        cache = cache or self.model.new_cache()
        with self._inferring():
            return to_host(self.model({"input_ids": to_device(input_ids, self.device)}, cache)), cache
