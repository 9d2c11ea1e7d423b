"""The engine for the built-in language models."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor, nn
from torch.nn import functional as F

from unified_trainer.engine.protocol import NO_TARGET, Array, Batch, LanguageEngine, Outcome
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_torch.device import best_device, to_device, to_host
from unified_trainer_torch.engine import TorchEngine
from unified_trainer_torch.language_model import LanguageModel
from unified_trainer_torch.models import build_model


def next_token_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Outcome:
    logits, labels = model(batch).flatten(0, 1), batch["labels"].flatten().long()
    total = F.cross_entropy(logits.float(), labels, ignore_index=NO_TARGET, reduction="sum")
    targets = (labels != NO_TARGET).sum()
    return Outcome(total / targets.clamp(min=1), targets)


class TorchLanguageEngine(TorchEngine, LanguageEngine):
    model: LanguageModel

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        super().__init__(build_model(config, best_device()), next_token_loss, recipe)
        self._config = config

    def _compile(self) -> None:
        """Blocks that are alike share one compiled program, which is much quicker to build."""
        for block in cast(nn.ModuleList, self.model.blocks):
            block.compile(dynamic=False)

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with self._inferring():
            outputs = map(to_host, self.model.stages(self._on_device(batch)))
            return dict(zip(self._config.stage_names(), outputs, strict=True))

    def logits(self, input_ids: Array, cache: list[Any] | None = None) -> tuple[Array, list[Any]]:
        cache = cache or self.model.new_cache()
        with self._inferring():
            return to_host(self.model({"input_ids": to_device(input_ids, self.device)}, cache)), cache
