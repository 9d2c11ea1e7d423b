"""The engine for the built-in language models."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from unified_trainer.engine.protocol import NO_TARGET, Array, Batch, LanguageEngine
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_jax.engine import JaxEngine
from unified_trainer_jax.layout import Tensors
from unified_trainer_jax.models import build_model
from unified_trainer_jax.models.base import LanguageModel

_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}


def next_token_loss(
    model: LanguageModel, batch: Mapping[str, Any], rngs: nnx.Rngs | None
) -> tuple[jax.Array, jax.Array]:
    logits, counts = model(batch, rngs=rngs).astype(jnp.float32), batch["labels"] != NO_TARGET
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(counts, batch["labels"], 0))
    targets = counts.sum()
    return jnp.where(counts, losses, 0).sum() / jnp.maximum(targets, 1), targets


class JaxLanguageEngine(JaxEngine, LanguageEngine):
    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        super().__init__(build_model(config, _DTYPES[recipe.precision]), next_token_loss, recipe)
        self._extend = self._compile(self._pure_logits, donate_argnums=2)

    def stages(self, batch: Batch) -> list[Array]:
        stages = self._compile(lambda weights, batch: list(self._layout.merge(weights).stages(batch)))
        return [np.array(output, np.float32) for output in stages(self._state.weights, batch)]

    def logits(self, input_ids: Array, cache: list[Any] | None = None) -> tuple[Array, list[Any]]:
        logits, cache = self._extend(self._state.weights, input_ids, cache)
        return np.array(logits, np.float32), cache

    def _pure_logits(
        self, weights: Tensors, input_ids: jax.Array, cache: list[Any] | None
    ) -> tuple[jax.Array, list[Any]]:
        model = self._layout.merge(weights)
        cache = cache or model.new_cache()
        return model({"input_ids": input_ids}, cache=cache), cache
