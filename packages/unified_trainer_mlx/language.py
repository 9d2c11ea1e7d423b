"""The engine for the built-in language models."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import mlx.core as mx

from unified_trainer.engine.protocol import WEIGHTS, Array, Batch, LanguageEngine, LossOutput
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.targets import chunk_size, deduplicate_prefix, trimmed, with_targets
from unified_trainer.models import ModelConfig
from unified_trainer_mlx.engine import MlxEngine, to_host
from unified_trainer_mlx.layers import build_model
from unified_trainer_mlx.layers.base import LanguageModel
from unified_trainer_mlx.loss import chunked_loss
from unified_trainer_mlx.tensors import Tensors

_SHAPES = 8
"""Lengths and numbers of targets are rounded up to this many, since each shape is compiled anew."""


class MlxLanguageEngine(MlxEngine, LanguageEngine):
    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        super().__init__(build_model(config, recipe), partial(self._next_token_loss, learns=True), recipe)
        self._config = config

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with self._module(self._tensors[WEIGHTS] | self._buffers) as model:
            states = list(model.states(super()._on_device(batch)))
            outputs = map(to_host, [*states, model.logits_of(states[-1])])
            return dict(zip(self._config.stage_names(), outputs, strict=True))

    def logits(self, input_ids: Array, cache: list[Any] | None = None) -> tuple[Array, list[Any]]:
        with self._module(self._tensors[WEIGHTS] | self._buffers) as model:
            cache = cache or model.new_cache()
            *_, state = model.states({"input_ids": mx.array(input_ids)}, cache)
            return to_host(model.logits_of(state)), cache

    def _on_device(self, batch: Batch) -> Any:
        batch = trimmed(deduplicate_prefix(batch, self._config), max(32, batch["labels"].shape[1] // _SHAPES))
        return super()._on_device(with_targets(batch, max(32, batch["labels"].size // _SHAPES)))

    def _pure_evaluate(self, tensors: Tensors, batch: Any) -> tuple[Any, ...]:
        with self._module(tensors) as model:
            return tuple(self._next_token_loss(model, batch, learns=False))

    def _next_token_loss(
        self, model: LanguageModel, batch: Mapping[str, mx.array], *, learns: bool
    ) -> LossOutput:
        config, (norm, matrix), (*_, state) = self._config, model.ends(), model.states(batch)
        x = norm(state.flatten(0, 1)[batch["places"]]).astype(model.dtype)
        size = chunk_size(config.vocab_size, self._recipe.precision, on_cpu=mx.default_device() == mx.cpu)
        return chunked_loss(x, batch["targets"], matrix, size, learns=learns, head_trains=not config.lora)
