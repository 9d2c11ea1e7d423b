"""The engine for the built-in language models."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import mlx.core as mx

from unified_trainer.engine import targets
from unified_trainer.engine.decoder import Decoder
from unified_trainer.engine.protocol import WEIGHTS, Array, Batch, LanguageEngine, LossOutput
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig, specs
from unified_trainer.models.packed import Packed
from unified_trainer_mlx.decoder import MlxDecoder
from unified_trainer_mlx.engine import MlxEngine, to_host
from unified_trainer_mlx.layers.dispatch import choose_path
from unified_trainer_mlx.layers.model import LanguageModel, build_model
from unified_trainer_mlx.loss import chunked_loss
from unified_trainer_mlx.memory import CacheKeeper
from unified_trainer_mlx.packed import PARTS, from_native_parts, matrix_of, native_parts
from unified_trainer_mlx.snapshot import copy_budget, snapshot
from unified_trainer_mlx.tensors import Tensors


class MlxLanguageEngine(MlxEngine, LanguageEngine):
    _model: LanguageModel

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        super().__init__(build_model(config, recipe), partial(self._next_token_loss, training=True), recipe)
        plan = config.adapter_plan(recipe.packed)
        self._head_trains = plan is None or plan.trains_head
        on_cpu = mx.default_device() == mx.cpu
        self._chunk_tokens = targets.chunk_size(config.vocab_size, recipe.precision, on_cpu=on_cpu)

    def read(self, group: str, name: str) -> Array:
        if (format := self._recipe.packed.get(name)) is None:
            return super().read(group, name)
        names = (name.removesuffix("weight") + part for part in PARTS)
        return from_native_parts(format, *(self.get(group, x) for x in names if x in self._buffers)).rows

    def write(self, group: str, name: str, value: Array) -> None:
        if (format := self._recipe.packed.get(name)) is None:
            super().write(group, name, value)
            return
        for part, array in native_parts(Packed(format, value)):
            self.put(group, name.removesuffix("weight") + part, array)

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with self._module(self._tensors[WEIGHTS] | self._buffers) as model:
            states = [output.hidden for output in model.hidden_states(super()._on_device(batch))]
            outputs = map(to_host, [*states, model.to_logits(states[-1])])
            return dict(zip(model.spec.output_names(), outputs, strict=True))

    def logits(self, input_ids: Array) -> Array:
        with self._module(self._tensors[WEIGHTS] | self._buffers) as model:
            *_, last = model.hidden_states({"input_ids": mx.array(input_ids)})
            return to_host(model.to_logits(last.hidden))

    def decoder(self, rows: int) -> Decoder:
        self._cache = CacheKeeper()  # The next step then frees the buffers that decoding leaves.
        mx.clear_cache()
        held = sum(x.nbytes for group in (*self._tensors.values(), self._buffers) for x in group.values())
        with self._module(self._tensors[WEIGHTS] | self._buffers) as model:
            return MlxDecoder(snapshot(model, copy_budget(held, self._recipe.assignment.devices)), rows)

    def attention_path(self, batch: Batch) -> str | None:
        if not any(isinstance(block.mixer, specs.Attention) for block in self._model.spec.blocks):
            return None
        return choose_path(self._on_device(batch)["input_ids"].shape[1])

    def _on_device(self, batch: Batch) -> Any:
        spec = self._model.spec
        return super()._on_device(
            targets.with_documents(targets.bucketed(targets.deduplicate_prefix(batch, spec)), spec)
        )

    def _pure_evaluate(self, tensors: Tensors, batch: Any) -> tuple[Any, ...]:
        with self._module(tensors) as model:
            return tuple(self._next_token_loss(model, batch, training=False))

    def _next_token_loss(
        self, model: LanguageModel, batch: Mapping[str, mx.array], *, training: bool
    ) -> LossOutput:
        *_, (hidden, _, auxiliary) = model.hidden_states(batch)
        _, head = model.norm_and_head()
        hidden = model.head_input(hidden.flatten(0, 1)[batch["target_indices"]]).astype(model.dtype)
        options: Any = {"training": training, "head_trains": self._head_trains, "cap": model.spec.logit_cap}
        options["change"] = model.head_change()
        loss = chunked_loss(hidden, batch["targets"], matrix_of(head), self._chunk_tokens, **options)
        return targets.with_aux_loss(mx, loss, auxiliary if training else (), mx.stop_gradient)
