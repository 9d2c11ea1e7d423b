"""The engine for the built-in language models."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from unified_trainer.engine.long_rows import LongRows, Pass
from unified_trainer.engine.objective import TOKEN_WEIGHTS, Objective, is_for_objective
from unified_trainer.engine.protocol import (
    WEIGHTS,
    Array,
    Batch,
    LanguageEngine,
    LossOutput,
    Step,
)
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.targets import (
    CONTINUES,
    chunk_size,
    with_aux_loss,
    with_documents,
    without_unread_fields,
)
from unified_trainer.models import ModelConfig, specs
from unified_trainer.models.chunk_state import PREVIOUS_SEGMENT, STATE, ChunkState
from unified_trainer_jax import device
from unified_trainer_jax.decoder import JaxDecoder
from unified_trainer_jax.engine import RecipeEngine, key_of
from unified_trainer_jax.layers.dispatch import name_path
from unified_trainer_jax.layers.mask import with_prefix_lengths
from unified_trainer_jax.layers.model import LanguageModel, build_model
from unified_trainer_jax.loss import chunked_loss
from unified_trainer_jax.model_graph import ModelGraph, split_model
from unified_trainer_jax.objective import TEACHER, ObjectiveLoss, Teacher, head_inputs
from unified_trainer_jax.programs import Programs
from unified_trainer_jax.tensors import Tensors, to_host

_LARGE_MICRO_BATCH = 2**19
"""In tokens x layers x width. A smaller one has under 50 MB of activations, so it is not worth a wait."""

ChunkFunction = Callable[[Tensors, Batch, jax.Array], Any]
"""Takes all tensors, a chunk of long rows with its `ChunkState`, and a seed as two words."""


def next_token_loss(
    chunk_tokens: int,
    head_trains: bool,
    model: LanguageModel,
    batch: Mapping[str, Any],
    key: jax.Array,
    train: bool,
) -> LossOutput:
    *_, (hidden, _, auxiliary) = model.hidden_states(batch, rngs=nnx.Rngs(key) if train else None)
    labels, head = batch["labels"].ravel(), model.head_matrix()
    hidden = model.head_input(hidden).reshape(-1, hidden.shape[-1])
    loss = chunked_loss(
        hidden,
        labels,
        head,
        model.dtype,
        chunk_tokens,
        trains=head_trains,
        cap=model.spec.logit_cap,
        change=model.head_change(),
    )
    return with_aux_loss(jnp, loss, auxiliary, jax.lax.stop_gradient)


class JaxLanguageEngine(RecipeEngine, LanguageEngine):
    _is_built_in = True
    _teacher: Teacher | None = None

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        model = build_model(config, recipe)
        graph = split_model(model)
        on_cpu = device.device_info().kind == "cpu"
        chunk_tokens = chunk_size(config.vocab_size, recipe.precision, on_cpu=on_cpu)
        plan = config.adapter_plan(recipe.packed)
        head_trains = plan is None or plan.trains_head
        self._next_token_loss = partial(next_token_loss, chunk_tokens, head_trains)
        self._objective_loss = ObjectiveLoss(Objective(), chunk_tokens, head_trains)
        super().__init__(graph, model, self._either_loss, recipe.with_native_names(graph.layout))
        self._architecture = model.spec
        self._dtype = model.dtype
        self._states_per_token = config.layers * config.width
        self._logits = self._compile(self._pure_logits)
        self._states = self._compile(self._pure_states)
        self._long_rows = LongRows(self, model.spec, recipe, self._put_rows)

    def use(self, graph: ModelGraph) -> None:
        super().use(graph)
        self._token_values = self._compile(self._pure_token_values)
        self._chunk_programs: dict[str, Callable[..., Any]] = {}

    def use_objective(self, objective: Objective, teacher: LanguageEngine | None = None) -> None:
        self._objective_loss = replace(self._objective_loss, objective=objective)
        other = cast(JaxLanguageEngine | None, teacher)
        self._teacher = self._as_teacher(other) if other else None
        self._long_rows.objective = objective
        self._long_rows.teacher = other._states_by_token if other else None
        self.use(self.graph)  # Programs of an earlier objective would take the same batches.

    def _as_teacher(self, engine: "JaxLanguageEngine") -> Teacher:
        """Return an engine's tensors as they are now, on the devices that train."""
        return Teacher(engine.tensors[WEIGHTS] | engine.buffers, engine.graph)

    def _either_loss(self, model: LanguageModel, batch: Batch, key: jax.Array, train: bool) -> LossOutput:
        loss = self._objective_loss if is_for_objective(batch) else self._next_token_loss
        return loss(model, batch, key, train)

    def _is_over_documents(self, batch: Batch) -> bool:
        """Return whether the loss of a batch is a mean over its documents' targets."""
        return not is_for_objective(batch) or self._objective_loss.objective.is_token_mean

    def _inputs(self, batch: Batch) -> Batch:
        """Return a batch with what its loss needs. That does not follow from its values, so ranks agree."""
        batch = without_unread_fields(batch, self._architecture)
        has_replies = "segment_ids" in batch and not self._is_over_documents(batch)
        if PREVIOUS_SEGMENT not in batch and has_replies:  # A chunk of long rows shares no prefix.
            batch = with_prefix_lengths(batch)
        batch = {name: x for name, x in batch.items() if name != CONTINUES}  # Nothing is trimmed here.
        return {**batch, TEACHER: self._teacher} if self._teacher and is_for_objective(batch) else batch

    def _training_inputs(self, batch: Batch) -> Batch:
        is_balanced = self._is_over_documents(batch)
        return self._inputs(with_documents(batch, self._architecture) if is_balanced else batch)

    def _passes(self, step: Step) -> Iterator[Pass]:
        return (one._replace(batch=self._training_inputs(one.batch)) for one in self._long_rows.passes(step))

    def gradients(self, batch: Batch) -> dict[str, Array]:
        return super().gradients(self._training_inputs(batch))

    def evaluate(self, batch: Batch, seed: int = 0) -> LossOutput:
        if self._long_rows.cuts(batch):
            return self._long_rows.evaluate(batch)
        if STATE in batch:
            return self._run_chunk(self._pure_scores, batch, by_rows=False)
        return self._evaluate_whole(self._inputs(batch), seed)

    def _evaluate_whole(self, inputs: Batch, seed: int) -> LossOutput:
        return super().evaluate(inputs, seed)

    def token_values(self, batch: Batch) -> Array:
        if self._long_rows.cuts(batch):
            return self._long_rows.token_values(batch)
        if STATE in batch:
            return self._own_rows(self._run_chunk(self._pure_token_values, batch))
        inputs = self._by_rows(self._inputs(batch))
        return self._own_rows(self._token_values(self.tensors[WEIGHTS] | self.buffers, inputs))

    def advance(self, chunk: Batch, seed: int) -> None:
        self._run_chunk(self._pure_advance, chunk, seed)

    def _states_by_token(self, batch: Batch) -> Array:
        """Return the field `TAUGHT` for a student that computes its rows in chunks."""

        def states_of(rows: Batch) -> Array:
            if STATE in rows:
                return to_host(self._run_chunk(self._pure_states, rows))
            return to_host(self._states(self.tensors[WEIGHTS] | self.buffers, self._inputs(rows)))

        rows = {name: array for name, array in batch.items() if name != TOKEN_WEIGHTS}
        return self._long_rows.by_token(states_of, rows)

    def _run_chunk(
        self, function: ChunkFunction, chunk: Batch, seed: int = 0, *, by_rows: bool = True
    ) -> Any:
        """Return a function's result for a chunk of long rows, and set the state after it."""

        def with_state(tensors: Tensors, inputs: Any, seeds: jax.Array) -> Any:
            state = ChunkState(inputs[STATE])
            return function(tensors, {**inputs, STATE: state}, seeds[0]), state.after

        if (name := function.__name__) not in self._chunk_programs:
            self._chunk_programs[name] = self._compile_chunk(with_state, by_rows)
        state: Any = chunk[STATE]
        inputs = self._by_rows(self._inputs({**chunk, STATE: state.before}))
        seeds = self._for_each_device(np.array(divmod(seed, 2**32), np.uint32))
        arguments = self._chunk_programs[name], self.tensors[WEIGHTS] | self.buffers, inputs, seeds
        result, state.after = self._caller(chunk)(*arguments)
        return result

    def _compile_chunk(self, function: Callable[..., Any], by_rows: bool) -> Callable[..., Any]:
        """Compile the program of `_run_chunk`. `by_rows` is true if its result has an entry for each row."""
        return self._compile(function)

    def _put_rows(self, rows: Array) -> jax.Array:
        return jnp.asarray(rows)

    def _by_rows(self, batch: Batch) -> Batch:
        """Return a batch as the programs take it. One device takes NumPy."""
        return batch

    def _own_rows(self, array: jax.Array) -> Array:
        return to_host(array)

    def _for_each_device(self, control: Array) -> Any:
        """Return a row for each device, which starts with the seed of its dropout."""
        return control[None]

    def _waits_for(self, batch: Batch) -> bool:
        """Return true for a large micro-batch on a CPU, where each queued one holds its activations."""
        return self._is_on_cpu and batch["labels"].size * self._states_per_token >= _LARGE_MICRO_BATCH

    def outputs(self, batch: Batch) -> dict[str, Array]:
        def all_outputs(tensors: Tensors, batch: Batch) -> list[jax.Array]:
            model = self.graph.merge(tensors)
            states = [output.hidden for output in model.hidden_states(batch)]
            return [*states, model.to_logits(states[-1])]

        outputs = self._compile(all_outputs)(self.tensors[WEIGHTS] | self.buffers, self._inputs(batch))
        return {
            name: np.array(value, np.float32)
            for name, value in zip(self._architecture.output_names(), outputs, strict=True)
        }

    def logits(self, input_ids: Array) -> Array:
        return to_host(self._logits(self._inference_tensors(), input_ids))

    def decoder(self, rows: int) -> JaxDecoder:
        return JaxDecoder(self._programs, self._inference_tensors(), rows)

    def _inference_tensors(self) -> Tensors:
        """Return the weights and buffers as they are now, on the devices that are to decode."""
        return self.tensors[WEIGHTS] | self.buffers

    def _inference_sharding(self) -> Sharding | None:
        """Return where caches and results lie, or None for the default device."""
        return None

    @cached_property
    def _programs(self) -> Programs:
        model = self.graph.merge(self.tensors[WEIGHTS] | self.buffers)
        return Programs(self.graph, model, self._compile, self._inference_sharding())

    def attention_path(self, batch: Batch) -> str | None:
        mixers = (block.mixer for block in self._architecture.blocks)
        layers = (mixer for mixer in mixers if isinstance(mixer, specs.Attention))
        paths = dict.fromkeys(name_path(spec, self._dtype, self._inputs(batch)) for spec in layers)
        return ", ".join(paths) or None

    def _pure_advance(self, tensors: Tensors, chunk: Batch, seed: jax.Array) -> None:
        key = key_of(seed)
        head_inputs(
            self._model(tensors, self._mode, key), chunk, nnx.Rngs(key) if self._mode == "train" else None
        )

    def _pure_scores(self, tensors: Tensors, batch: Batch, seed: jax.Array | None = None) -> LossOutput:
        return self._pure_evaluate(tensors, batch, jnp.zeros(2, jnp.uint32))

    def _pure_states(self, tensors: Tensors, batch: Batch, seed: jax.Array | None = None) -> jax.Array:
        states, _ = head_inputs(self.graph.merge(tensors), batch, None)
        return states.reshape(*batch["labels"].shape, -1).astype(jnp.float32)

    def _pure_token_values(self, tensors: Tensors, batch: Batch, seed: jax.Array | None = None) -> jax.Array:
        model = self._model(tensors, "evaluate", jax.random.key(0))
        return self._objective_loss.token_values(model, batch)[0].value

    def _pure_logits(self, tensors: Tensors, input_ids: jax.Array) -> jax.Array:
        model = self.graph.merge(tensors)
        *_, last = model.hidden_states({"input_ids": input_ids})
        return model.to_logits(last.hidden).astype(jnp.float32)
