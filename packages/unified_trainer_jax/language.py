"""The engine for the built-in language models."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from unified_trainer.engine.protocol import NO_TARGET, WEIGHTS, Array, Batch, LanguageEngine, Outcome
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_jax.arrays import Tensors
from unified_trainer_jax.engine import RecipeEngine
from unified_trainer_jax.models import build_model
from unified_trainer_jax.models.base import LanguageModel
from unified_trainer_jax.parts import take_apart

_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}


def next_token_loss(model: LanguageModel, batch: Mapping[str, Any], key: jax.Array, train: bool) -> Outcome:
    logits = model(batch, rngs=nnx.Rngs(key) if train else None).astype(jnp.float32)
    counts = batch["labels"] != NO_TARGET
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(counts, batch["labels"], 0))
    targets = counts.sum()
    return Outcome(jnp.where(counts, losses, 0).sum() / jnp.maximum(targets, 1), targets)


class JaxLanguageEngine(RecipeEngine, LanguageEngine):
    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        model = build_model(config, _DTYPES[recipe.precision])
        parts = take_apart(model)
        super().__init__(parts, model, next_token_loss, recipe.in_own_names(parts.layout))
        self._config = config
        self._extend = self._compile(self._pure_logits, donate_argnums=2)

    def outputs(self, batch: Batch) -> dict[str, Array]:
        stages = self._compile(lambda weights, batch: list(self.parts.merge(weights).stages(batch)))
        outputs = (np.array(output, np.float32) for output in stages(self.tensors[WEIGHTS], batch))
        return dict(zip(self._config.stage_names(), outputs, strict=True))

    def logits(self, input_ids: Array, cache: list[Any] | None = None) -> tuple[Array, list[Any]]:
        logits, cache = self._extend(self.tensors[WEIGHTS], input_ids, cache)
        return np.array(logits, np.float32), cache

    def _pure_logits(
        self, weights: Tensors, input_ids: jax.Array, cache: list[Any] | None
    ) -> tuple[jax.Array, list[Any]]:
        model = self.parts.merge(weights)
        cache = cache or model.new_cache()
        return model({"input_ids": input_ids}, cache=cache), cache
