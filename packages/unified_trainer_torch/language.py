"""The engine for the built-in language models."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from unified_trainer.engine import targets
from unified_trainer.engine.long_rows import LongRows, Pass
from unified_trainer.engine.objective import Objective
from unified_trainer.engine.protocol import Array, Batch, LanguageEngine, LossOutput, Step
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer.models.chunk_state import STATE
from unified_trainer.models.forward import BatchContext, capped
from unified_trainer_torch.decoding.decoder import TorchDecoder
from unified_trainer_torch.device import DTYPES, best_device, to_device, to_host, true_fp32
from unified_trainer_torch.driver import LossFunction
from unified_trainer_torch.frozen import FrozenLayer, project
from unified_trainer_torch.layers.attention import Attention
from unified_trainer_torch.layers.dispatch import Plan
from unified_trainer_torch.layers.model import LanguageModel, build_model
from unified_trainer_torch.loss import (
    CrossEntropy,
    chunked_loss,
    compile_cross_entropy,
    cross_entropy_in_place,
)
from unified_trainer_torch.objective import HeadInputs, LanguageModelEngine
from unified_trainer_torch.rng import seeded
from unified_trainer_torch.tensors import model_tensors

_COMPILED_LENGTHS = 4
"""Compiled rows are trimmed to one of so many lengths. Each takes some seconds to compile."""
_MAX_PROGRAMS = 64
"""Lengths x kinds of block. Past its limit, which is 8 by default, `torch.compile` stops compiling."""


def _recomputing_adapter_inputs(loss: LossFunction) -> LossFunction:
    """Let `torch.compile` compute again what is `recomputable`. It would keep each input of a product."""

    def compiling_loss(model: Any, batch: Any) -> LossOutput:
        with torch._functorch.config.patch(ban_recompute_materialized_backward=False):
            return loss(model, batch)

    return compiling_loss


class TorchLanguageEngine(LanguageModelEngine):
    model: LanguageModel
    _is_built_in = True
    _formula: CrossEntropy = staticmethod(cross_entropy_in_place)

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        on_cpu = best_device().type == "cpu"
        self._chunk_tokens = targets.chunk_size(config.vocab_size, recipe.precision, on_cpu=on_cpu)
        model = build_model(config, recipe.packed)
        super().__init__(model, self._loss, recipe)
        if recipe.activation_checkpointing:
            self.model.checkpoint = partial(checkpoint, **self._checkpointing())
        self._long_rows = LongRows(
            self, model.spec, recipe, partial(to_device, device=self.device), Tensor.copy_
        )

    def use_objective(self, objective: Objective, teacher: LanguageEngine | None = None) -> None:
        super().use_objective(objective, teacher)
        self._long_rows.objective = objective
        self._long_rows.teacher = self._teacher._states_by_token if self._teacher else None

    def _passes(self, step: Step) -> Iterator[Pass]:
        return self._long_rows.passes(step)

    def advance(self, chunk: Batch, seed: int) -> None:
        inputs = self._model_inputs(chunk)
        with torch.no_grad(), true_fp32(), seeded(self.device, seed), self._in_precision():
            self._with_whole_weights(lambda: self.model.last_output(inputs).hidden)

    def evaluate(self, batch: Batch) -> LossOutput:
        return self._long_rows.evaluate(batch) if self._long_rows.cuts(batch) else super().evaluate(batch)

    def token_values(self, batch: Batch) -> Array:
        return (
            self._long_rows.token_values(batch)
            if self._long_rows.cuts(batch)
            else super().token_values(batch)
        )

    def _states_by_token(self, batch: Batch) -> Array:
        return self._long_rows.by_token(super()._states_by_token, batch)

    def _materialize(self) -> dict[str, Tensor]:
        return model_tensors(self.model.to_empty(device=self.device))

    def _compile(self) -> None:
        """Compile each block. Those that are alike share one program, which is much quicker to build."""
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, _MAX_PROGRAMS)
        for block in self.model.block_list():
            block.compile(dynamic=False)
        self._formula = compile_cross_entropy()
        if any(isinstance(layer, FrozenLayer) for layer in self.model.modules()):
            self.loss_module.loss = _recomputing_adapter_inputs(self.loss_module.loss)

    def _model_inputs(self, batch: Batch) -> Any:
        state, batch = batch.get(STATE), {name: x for name, x in batch.items() if name != STATE}
        if self.device.type != "cuda":  # Flash attention cannot share a prefix.
            batch = targets.deduplicate_prefix(batch, self.model.spec)
        if self._is_compiled and not self._is_over_documents(batch):
            batch = targets.with_targets(batch)  # It has one of a few widths already.
        elif self._is_compiled:
            step = targets.bucket_step(batch["labels"].shape[1], _COMPILED_LENGTHS)
            batch = targets.with_targets(targets.trimmed(batch, step))
        elif self.device.type == "mps":  # It keeps a graph for each shape.
            batch = targets.bucketed(batch)
        else:
            batch = targets.with_targets(targets.with_short_spread(targets.trimmed(batch, 8)))
        if torch.is_grad_enabled() and self._is_over_documents(batch):
            batch = targets.with_documents(batch, self.model.spec)
        return self._arrays_on_device(batch) | {"host_segment_ids": batch.get("segment_ids"), STATE: state}

    def _head_inputs(self, inputs: Mapping[str, Tensor]) -> HeadInputs:
        hidden, _, auxiliary = self.model.last_output(inputs)
        hidden = hidden.flatten(0, 1).index_select(0, inputs["target_indices"])
        return HeadInputs(self.model.head_input(hidden), auxiliary)

    def _to_logits(self, states: Tensor) -> Tensor:
        return capped(torch, project(states, self.model.norm_and_head()[1]), self.model.spec.logit_cap)

    def _head_weights(self) -> list[Tensor]:
        return list(self.model.norm_and_head()[1].parameters())

    def _next_token_loss(self, inputs: Mapping[str, Tensor]) -> LossOutput:
        states, auxiliary = self._head_inputs(inputs)
        head = self._to_logits, self._head_weights()
        loss = chunked_loss(states, inputs["targets"], *head, self._chunk_tokens, self._formula)
        return targets.with_aux_loss(torch, loss, auxiliary, Tensor.detach)

    def attention_path(self, batch: Batch) -> str | None:
        context = BatchContext(self._model_inputs(batch), None)
        layers = (layer for layer in self.model.modules() if isinstance(layer, Attention))

        def path_of(layer: Attention) -> str:
            shape = *context.input_ids.shape, layer.spec.heads, layer.spec.head_size
            q = context.input_ids.new_empty(shape, dtype=DTYPES[self._recipe.precision])
            return cast(Plan, layer.prepare(context, None)[0]).describe(q, compiled=self._is_compiled)

        with self._in_precision():
            return ", ".join(dict.fromkeys(map(path_of, layers))) or None

    def outputs(self, batch: Batch) -> dict[str, Array]:
        inputs = self._arrays_on_device(batch)
        with self._inference():
            states = [output.hidden for output in self.model.hidden_states(inputs)]
            outputs = map(to_host, [*states, self.model.to_logits(states[-1])])
            return dict(zip(self.model.spec.output_names(), outputs, strict=True))

    def logits(self, input_ids: Array) -> Array:
        batch = {"input_ids": to_device(input_ids, self.device)}
        with self._inference():
            return to_host(self._with_whole_weights(lambda: self.model(batch)))

    def decoder(self, rows: int) -> TorchDecoder:
        return TorchDecoder(self.model, self.infer, rows, self.device, DTYPES[self._recipe.precision])
