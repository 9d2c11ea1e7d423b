"""The engine for the built-in language models."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from unified_trainer.engine.protocol import WEIGHTS, Array, Batch, LanguageEngine, LossOutput
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.targets import chunk_size
from unified_trainer.models import ModelConfig
from unified_trainer_jax.engine import RecipeEngine
from unified_trainer_jax.layers import build_model
from unified_trainer_jax.layers.base import LanguageModel
from unified_trainer_jax.layers.decoder import LayerCache
from unified_trainer_jax.loss import chunked_loss
from unified_trainer_jax.model_state import split_model
from unified_trainer_jax.tensors import Tensors


def next_token_loss(
    size: int, head_trains: bool, model: LanguageModel, batch: Mapping[str, Any], key: jax.Array, train: bool
) -> LossOutput:
    *_, state = model.states(batch, rngs=nnx.Rngs(key) if train else None)
    x, labels = model.ends()[0](state).reshape(-1, state.shape[-1]), batch["labels"].ravel()
    return chunked_loss(x, labels, model.head_matrix(), model.dtype, size, trains=head_trains)


class JaxLanguageEngine(RecipeEngine, LanguageEngine):
    _is_built_in = True

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        parts = split_model(model := build_model(config, recipe))
        size = chunk_size(config.vocab_size, recipe.precision, on_cpu=jax.default_backend() == "cpu")
        loss = partial(next_token_loss, size, config.lora is None)
        super().__init__(parts, model, loss, recipe.in_own_names(parts.layout))
        self._config = config
        self._extend = self._compile(self._pure_logits, donate_argnums=2)

    def outputs(self, batch: Batch) -> dict[str, Array]:
        def stages(tensors: Tensors, batch: Batch) -> list[jax.Array]:
            model = self.parts.merge(tensors)
            states = list(model.states(batch))
            return [*states, model.logits_of(states[-1])]

        outputs = self._compile(stages)(self.tensors[WEIGHTS] | self.buffers, batch)
        return {
            name: np.array(one, np.float32)
            for name, one in zip(self._config.stage_names(), outputs, strict=True)
        }

    def logits(self, input_ids: Array, cache: list[Any] | None = None) -> tuple[Array, list[Any]]:
        tensors = self.tensors[WEIGHTS] | self.buffers
        cache = cache or self.parts.merge(tensors).new_cache()
        if isinstance(cache[0], LayerCache):
            length = int(cache[0].length) + input_ids.shape[1]
            cache = [one.with_room_for(length) for one in cache]
        logits, cache = self._extend(tensors, input_ids, cache)
        return np.array(logits, np.float32), cache

    def _pure_logits(
        self, tensors: Tensors, input_ids: jax.Array, cache: list[Any]
    ) -> tuple[jax.Array, list[Any]]:
        model = self.parts.merge(tensors)
        *_, state = model.states({"input_ids": input_ids}, cache)
        return model.logits_of(state), cache
