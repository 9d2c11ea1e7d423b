"""The engine for the built-in language models."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx

from unified_trainer.engine import targets
from unified_trainer.engine.decoder import Decoder
from unified_trainer.engine.long_rows import TAUGHT, LongRows, Pass, at_tokens
from unified_trainer.engine.objective import TOKEN_WEIGHTS, Objective, TokenValues, is_for_objective
from unified_trainer.engine.protocol import Array, Batch, LanguageEngine, LossOutput, Step
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig, specs
from unified_trainer.models.chunk_state import STATE, ChunkState, State
from unified_trainer.models.forward import Auxiliary
from unified_trainer.models.packed import Packed
from unified_trainer_mlx.compiling import finish_computing, start_computing
from unified_trainer_mlx.decoder import MlxDecoder
from unified_trainer_mlx.engine import MlxEngine, to_host
from unified_trainer_mlx.layers.dispatch import choose_path
from unified_trainer_mlx.layers.mask import prefix_fields
from unified_trainer_mlx.layers.model import LanguageModel, build_model
from unified_trainer_mlx.loss import chunked_loss
from unified_trainer_mlx.memory import CacheKeeper
from unified_trainer_mlx.objective import XP, ChunkedValues, Readout, in_rows
from unified_trainer_mlx.packed import PARTS, from_native_parts, matrix_of, native_parts
from unified_trainer_mlx.snapshot import copy_budget, snapshot
from unified_trainer_mlx.tensors import Tensors

_FIELDS, _TEACHER_STATES, _TEACHER_TENSORS = "objective's fields", "teacher's states", "teacher's tensors"
"""What the inputs of a batch for an objective have beside the model's. The fields are not trimmed."""


class MlxLanguageEngine(MlxEngine, LanguageEngine):
    _model: LanguageModel
    _objective: Objective
    _teacher: "MlxLanguageEngine | None" = None

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        super().__init__(build_model(config, recipe), partial(self._batch_loss, training=True), recipe)
        plan = config.adapter_plan(recipe.packed)
        self._head_trains = plan is None or plan.trains_head
        on_cpu = mx.default_device() == mx.cpu
        self._chunk_tokens = targets.chunk_size(config.vocab_size, recipe.precision, on_cpu=on_cpu)
        self._frozen_states = self._compiled(self._pure_states)
        self._long_rows = LongRows(self, self._model.spec, recipe, mx.array)

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self._model.kernels else super()._compiled(function)

    def _compile_loss(self) -> None:
        super()._compile_loss()
        self._chunk_programs: dict[str, Callable[..., Any]] = {}

    def use_objective(self, objective: Objective, teacher: LanguageEngine | None = None) -> None:
        self._objective, self._teacher = objective, cast("MlxLanguageEngine | None", teacher)
        self._compile_loss()
        self._values = self._compiled(self._pure_values)
        self._long_rows.objective = objective
        self._long_rows.teacher = self._teacher._states_by_token if self._teacher else None

    def _passes(self, step: Step) -> Iterator[Pass]:
        return self._long_rows.passes(step)

    def advance(self, chunk: Batch, seed: int) -> None:
        mx.random.seed(seed)
        self._run_chunk(self._pure_advance, chunk)

    def _run_chunk(self, function: Callable[[Tensors, Any], Any], chunk: Batch) -> Any:
        """Return `function(tensors, inputs)` for a chunk of long rows, and set the state after it."""

        def with_state(tensors: Tensors, inputs: Any, before: State) -> tuple[Any, State]:
            state = ChunkState(before)
            return function(tensors, {**inputs, STATE: state}), state.after

        if (name := function.__name__) not in self._chunk_programs:
            self._chunk_programs[name] = self._compiled(with_state)
        arrays = dict(chunk)
        state: Any = arrays.pop(STATE)
        inputs = self._on_device(arrays)
        result, state.after = self._chunk_programs[name](self._model_tensors(), inputs, state.before)
        finish_computing(result, state.after)
        return result

    def evaluate(self, batch: Batch) -> LossOutput:
        return self._long_rows.evaluate(batch) if self._long_rows.cuts(batch) else super().evaluate(batch)

    def _evaluate_locally(self, batch: Batch) -> LossOutput:
        if STATE in batch:
            return LossOutput(*self._run_chunk(self._pure_evaluate, batch))
        return super()._evaluate_locally(batch)

    def _states_by_token(self, batch: Batch) -> Array:
        """Return the field `TAUGHT` for a student that computes its rows in chunks."""

        def states_of(rows: Batch) -> Array:
            if STATE in rows:
                states = self._run_chunk(self._pure_states, rows)
            else:
                states = self._frozen_states(
                    self._model_tensors(), self._model_inputs(targets.bucketed(rows))
                )
                start_computing(states)
            return at_tokens(to_host(states), rows)

        rows = {name: array for name, array in batch.items() if name != TOKEN_WEIGHTS}
        return self._long_rows.by_token(states_of, rows)

    def token_values(self, batch: Batch) -> Array:
        if self._long_rows.cuts(batch):
            return self._long_rows.token_values(batch)
        if STATE in batch:
            return to_host(self._run_chunk(self._pure_values, batch))
        inputs = self._on_device(batch)
        self._cache.see(inputs)
        values = self._values(self._model_tensors(), inputs)
        start_computing(values)
        return to_host(values)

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
        with self._module(self._model_tensors()) as model:
            states = [output.hidden for output in model.hidden_states(self._model_inputs(batch))]
            outputs = map(to_host, [*states, model.to_logits(states[-1])])
            return dict(zip(model.spec.output_names(), outputs, strict=True))

    def logits(self, input_ids: Array) -> Array:
        with self._module(self._model_tensors()) as model:
            *_, last = model.hidden_states({"input_ids": mx.array(input_ids)})
            return to_host(model.to_logits(last.hidden))

    def decoder(self, rows: int) -> Decoder:
        self._cache = CacheKeeper()  # The next step then frees the buffers that decoding leaves.
        mx.clear_cache()
        held = sum(x.nbytes for group in (*self._tensors.values(), self._buffers) for x in group.values())
        with self._module(self._model_tensors()) as model:
            return MlxDecoder(snapshot(model, copy_budget(held, self._recipe.assignment.devices)), rows)

    def attention_path(self, batch: Batch) -> str | None:
        if not any(isinstance(block.mixer, specs.Attention) for block in self._model.spec.blocks):
            return None
        return choose_path(self._prepared(batch)["input_ids"].shape[1])

    def _prepared(self, batch: Batch) -> Batch:
        """Return the batch as the model computes it: trimmed, and with its targets."""
        spec = self._model.spec
        batch = targets.bucketed(targets.deduplicate_prefix(batch, spec))
        is_over_documents = not is_for_objective(batch) or self._objective.is_token_mean
        return targets.with_documents(batch, spec) if is_over_documents else batch

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        return {**super()._on_device(batch), **prefix_fields(batch, self._model.spec)}

    def _on_device(self, batch: Batch) -> Any:
        batch = dict(targets.without_unread_fields(batch, self._model.spec))
        taught, prepared = batch.pop(TAUGHT, None), self._prepared(batch)
        inputs = self._model_inputs(prepared)
        if is_for_objective(batch):
            inputs[_FIELDS] = super()._on_device(batch)
            if teacher := self._teacher:  # As arguments, its tensors are no constants of a compiled function.
                inputs[_TEACHER_TENSORS] = tensors = teacher._model_tensors()
                if taught is None:
                    rows = teacher._model_inputs(targets.bucketed(batch))
                    inputs[_TEACHER_STATES] = teacher._frozen_states(tensors, rows)
                else:
                    places = divmod(prepared["target_indices"], prepared["labels"].shape[1])
                    inputs[_TEACHER_STATES] = mx.array(taught[places], teacher._model.dtype)
        return inputs

    def _pure_advance(self, tensors: Tensors, inputs: Any) -> tuple[()]:
        with self._module(tensors, training=True, dropout=self._recipe.dropout) as model:
            deque(model.hidden_states(inputs), maxlen=0)
        return ()

    def _pure_evaluate(self, tensors: Tensors, batch: Any) -> tuple[Any, ...]:
        with self._module(tensors) as model:
            return tuple(self._batch_loss(model, batch, training=False))

    def _pure_values(self, tensors: Tensors, inputs: Any) -> mx.array:
        with self._module(tensors) as model:
            states, _ = _target_states(model, inputs)
            return self._token_values(_readout(model, states), inputs, training=False).value

    def _pure_states(self, tensors: Tensors, inputs: Any) -> mx.array:
        with self._module(tensors) as model:
            return _target_states(model, inputs)[0]

    def _batch_loss(self, model: LanguageModel, inputs: dict[str, Any], *, training: bool) -> LossOutput:
        states, auxiliary = _target_states(model, inputs)
        head = _readout(model, states)
        if _FIELDS in inputs:
            values = self._token_values(head, inputs, training=training)
            mean, weight, metrics = self._objective.loss(XP, values, inputs[_FIELDS])
            loss = LossOutput(mean, mx.array(weight), {name: mx.array(x) for name, x in metrics.items()})
        else:
            options: Any = {"training": training, "head_trains": self._head_trains}
            options |= {"cap": head.cap, "change": head.change}
            loss = chunked_loss(states, inputs["targets"], head.matrix, self._chunk_tokens, **options)
        return targets.with_aux_loss(mx, loss, auxiliary if training else (), mx.stop_gradient)

    def _token_values(self, student: Readout, inputs: dict[str, Any], *, training: bool) -> TokenValues:
        """Return the objective's values as [rows, tokens]."""
        teacher = None
        if self._teacher:
            with self._teacher._module(inputs[_TEACHER_TENSORS]) as model:
                teacher = _readout(model, inputs[_TEACHER_STATES])
        chunks = ChunkedValues(self._objective, student, teacher, inputs["targets"], self._chunk_tokens)
        if not training:
            values = chunks.without_gradients()
        elif student.change or (self._head_trains and isinstance(student.matrix, mx.array)):
            values = chunks.under_trained_head()
        else:
            values = chunks.under_frozen_head()
        return in_rows(values, inputs, inputs[_FIELDS]["labels"].shape[1])


def _target_states(model: LanguageModel, inputs: Mapping[str, Any]) -> tuple[mx.array, Sequence[Auxiliary]]:
    """Return what the head multiplies at each target, and what the blocks add to training."""
    *_, (hidden, _, auxiliary) = model.hidden_states(inputs)
    return model.head_input(hidden.flatten(0, 1)[inputs["target_indices"]]).astype(model.dtype), auxiliary


def _readout(model: LanguageModel, states: mx.array) -> Readout:
    return Readout(states, matrix_of(model.norm_and_head()[1]), model.head_change(), model.spec.logit_cap)
