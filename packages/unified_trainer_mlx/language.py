"""The engine for the built-in language models."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from unified_trainer.engine.protocol import NO_TARGET, WEIGHTS, Array, Batch, LanguageEngine, Outcome
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_mlx.engine import MlxEngine, on_device, to_host
from unified_trainer_mlx.models import build_model
from unified_trainer_mlx.models.base import LanguageModel

_DTYPES = {"fp32": mx.float32, "bf16": mx.bfloat16, "fp16": mx.float16}


def next_token_loss(model: LanguageModel, batch: Mapping[str, mx.array]) -> Outcome:
    logits, counts = model(batch).astype(mx.float32), mx.not_equal(batch["labels"], NO_TARGET)
    losses = nn.losses.cross_entropy(logits, mx.where(counts, batch["labels"], 0))
    targets = counts.sum()
    return Outcome(mx.where(counts, losses, 0).sum() / mx.maximum(targets, 1), targets)


class MlxLanguageEngine(MlxEngine, LanguageEngine):
    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        super().__init__(build_model(config, _DTYPES[recipe.precision]), next_token_loss, recipe)
        self._config = config

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with self._module(self._tensors[WEIGHTS]) as model:
            outputs = map(to_host, model.stages(on_device(batch)))
            return dict(zip(self._config.stage_names(), outputs, strict=True))

    def logits(self, input_ids: Array, cache: list[Any] | None = None) -> tuple[Array, list[Any]]:
        with self._module(self._tensors[WEIGHTS]) as model:
            cache = cache or model.new_cache()
            return to_host(model({"input_ids": mx.array(input_ids)}, cache)), cache
