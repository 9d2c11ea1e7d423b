"""Trains an MLX module, with two compiled functions: one differentiates a micro-batch, and one updates."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from unified_trainer.engine.activations import LOSS, record_outputs
from unified_trainer.engine.layout import TensorLayout
from unified_trainer.engine.long_rows import Pass, whole_passes
from unified_trainer.engine.protocol import (
    BUFFERS,
    EMA,
    WEIGHTS,
    Array,
    Batch,
    Engine,
    LossOutput,
    Step,
    StepResult,
)
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.recurrent import double_bias_updates
from unified_trainer.engine.update_rule import Counters
from unified_trainer.models.chunk_state import STATE, ChunkState, State
from unified_trainer.utils.modes import frozen_layers
from unified_trainer.utils.trees import map_leaves
from unified_trainer_mlx import optimizer
from unified_trainer_mlx.compiling import compiled, finish_computing, start_computing
from unified_trainer_mlx.distributed import from_first, mean_over_ranks
from unified_trainer_mlx.memory import CacheKeeper, wire_memory
from unified_trainer_mlx.tensors import Tensors, as_input, assign, flat, from_numpy, layout_of, to_numpy

LossFunction = Callable[[Any, Any], LossOutput]


class MlxEngine(Engine):
    """Holds the tensors, and puts them into the module for the time of each call.

    `doubled_rows` are the leading rows of biases that train as two of torch's; see `CustomModel`.
    """

    _counters: Counters

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        recipe: Recipe,
        layout: TensorLayout | None = None,
        doubled_rows: Mapping[str, int] = {},
    ) -> None:
        wire_memory()
        self._model = model
        self._loss = loss
        self._frozen = frozen_layers(model)
        self._recipe, self._is_distributed = recipe, recipe.assignment.devices > 1
        self._layouts = recipe.layouts(layout or layout_of(model))
        self._layouts |= {slot: self._layouts[slot].for_gradients() for slot in recipe.slots}
        self._doubled_rows = doubled_rows
        tensors = flat(model.parameters())
        weights = {name: tensors[name] for name in self._layouts[WEIGHTS].native}
        self._buffers = {name: tensors[name] for name in self._layouts[BUFFERS].native}
        self._tensors: dict[str, Tensors] = {group: dict(weights) for group in recipe.weight_groups}
        for slot in recipe.slots:
            self._tensors[slot] = {name: mx.zeros_like(weights[name]) for name in recipe.names_in(slot)}
        self.write_counters(recipe.rule.initial_counters())
        self._cache = CacheKeeper()
        self._update = compiled(self._pure_update) if recipe.jit_compile else self._pure_update
        self._compile_loss()

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs the model, compiled if the recipe asks for that."""
        return compiled(function) if self._recipe.jit_compile else function

    def _compile_loss(self) -> None:
        """Make the functions that compute the loss, without the traces of any earlier one."""
        self._differentiate = self._compiled(self._pure_gradients)
        self._evaluate = self._compiled(self._pure_evaluate)

    def step(self, step: Step) -> StepResult:
        expected, scale = mx.array(step.batch.weight, mx.float32), self._counters.loss_scale
        sums = None
        changed: Tensors = {}
        for batch, seed, _, state in self._passes(step):
            inputs = self._on_device(batch)
            if sums is None:
                self._cache.see(inputs)
            else:
                start_computing(sums)  # Left lazy, all micro-batches could be in memory at once.
            mx.random.seed(seed)
            arguments = self._tensors[WEIGHTS], self._buffers | changed, inputs, scale, expected, sums
            if state is None:
                sums, changed, _ = self._differentiate(*arguments)
            else:
                sums, changed, state.gradient = self._differentiate(*arguments, state.before, state.gradient)
                finish_computing(sums, state.gradient)
        if self._is_distributed:  # The update divides by the fraction, so means serve as sums.
            start_computing(sums, changed)
            sums, changed = mean_over_ranks(sums), from_first(changed)
        lr = mx.array(step.learning_rate, mx.float32)
        self._tensors, counters, result = self._update(self._tensors, tuple(self._counters), sums, lr)
        self._counters, result = Counters(*counters), StepResult(*result)
        self._buffers |= {
            name: mx.where(result.applied, new, self._buffers[name]) for name, new in changed.items()
        }
        del sums  # MLX reuses a buffer in place only if nothing else holds it.
        start_computing(self._tensors, self._buffers, counters, result)
        return result

    def _passes(self, step: Step) -> Iterator[Pass]:
        return whole_passes(step)

    def evaluate(self, batch: Batch) -> LossOutput:
        output = self._evaluate_locally(batch)
        if not self._is_distributed:
            return output
        names = sorted(output.metrics)
        means = [output.mean, *(mx.where(output.weight == 0, 0, output.metrics[name]) for name in names)]
        sums = mx.distributed.all_sum(mx.stack([*(mean * output.weight for mean in means), output.weight]))
        mx.eval(sums)
        mean, *metrics = sums[:-1] / mx.maximum(sums[-1], 1)
        return LossOutput(mean, sums[-1], dict(zip(names, metrics, strict=True)))

    def _evaluate_locally(self, batch: Batch) -> LossOutput:
        mx.random.seed(0)
        results = self._evaluate(self._model_tensors(), self._on_device(batch))
        start_computing(results)
        return LossOutput(*results)

    def gradients(self, batch: Batch) -> dict[str, Array]:
        def mean(weights: Tensors) -> mx.array:
            with self._module(weights | self._buffers, training=True, dropout=False) as model:
                return self._loss(model, self._on_device(batch)).mean

        gradients, layout = mx.grad(mean)(self._tensors[WEIGHTS]), self._layouts[WEIGHTS].for_gradients()
        mx.eval(gradients)
        return {
            name: layout.gather(name, lambda native: to_host(gradients[native])) for name in layout.stored
        }

    def outputs(self, batch: Batch) -> dict[str, Array]:
        with (
            self._module(self._model_tensors(), training=True, dropout=False) as model,
            record_outputs(dict(model.named_modules()), self._layouts[WEIGHTS].without_cells()) as outputs,
        ):
            outputs[LOSS] = self._loss(model, self._on_device(batch)).mean
        return {name: to_host(output) for name, output in outputs.items()}

    def layouts(self) -> Mapping[str, TensorLayout]:
        return self._layouts

    def get(self, group: str, native_name: str) -> Array:
        return to_numpy((self._buffers if group == BUFFERS else self._tensors[group])[native_name])

    def put(self, group: str, native_name: str, value: Array) -> None:
        tensors = self._buffers if group == BUFFERS else self._tensors[group]
        tensors[native_name] = from_numpy(value, tensors[native_name].dtype)

    def read_counters(self) -> Counters:
        return self._counters.on_host()

    def write_counters(self, counters: Counters) -> None:
        self._counters = Counters(*map(mx.array, counters))

    def _model_tensors(self) -> Tensors:
        return self._tensors[WEIGHTS] | self._buffers

    def _on_device(self, batch: Batch) -> Any:
        return map_leaves(as_input, batch)

    @contextmanager
    def _module(self, tensors: Tensors, *, training: bool = False, dropout: bool = True) -> Iterator[Any]:
        """Yield the module with these tensors. Afterwards it holds none, so they are not kept alive twice."""
        self._model.train(training and dropout)
        if training and not dropout:
            for layer in self._model.modules():
                if isinstance(layer, nn.BatchNorm):
                    layer.train()
        for layer in self._frozen:
            layer.eval()
        assign(self._model, tensors)
        try:
            yield self._model
        finally:
            self._model.apply(lambda weight: mx.zeros(weight.shape))

    def _pure_evaluate(self, tensors: Tensors, batch: Any) -> tuple[Any, ...]:
        with self._module(tensors) as model:
            mean, weight, metrics = self._loss(model, batch)
        return mean, mx.array(weight), {name: mx.array(value) for name, value in metrics.items()}

    def _pure_gradients(
        self,
        weights: Tensors,
        buffers: Tensors,
        batch: Any,
        scale: mx.array,
        expected: mx.array,
        sums: Any,
        before: State | None = None,
        gradient: State | None = None,
    ) -> Any:
        """Return the sums (gradients, loss, fraction, metrics) with a batch added, and changed buffers.

        A chunk of long rows has the arrays of its `ChunkState`. The third result is the gradient by `before`.
        """

        def objective(weights: Tensors, before: State) -> tuple[Any, ...]:
            state = ChunkState(before, gradient) if before else None
            with self._module(weights | buffers, training=True, dropout=self._recipe.dropout) as model:
                mean, weight, metrics = self._loss(model, {**batch, STATE: state} if state else batch)
                now = flat(model.parameters()) if buffers else {}
            fraction = mx.stop_gradient(weight / expected)
            changed = {name: now[name] for name, old in buffers.items() if now[name] is not old}
            metrics = {name: mx.where(fraction == 0, 0, value * fraction) for name, value in metrics.items()}
            scaled = mean * (fraction * scale)
            return (
                scaled + state.later_loss() if state else scaled,
                mean * fraction,
                fraction,
                metrics,
                changed,
            )

        results, (gradients, by_state) = mx.value_and_grad(objective, (0, 1))(weights, before or [])
        _, loss, fraction, metrics, changed = results
        more = self._mask_empty((gradients, loss, fraction, metrics), fraction)
        changed = {name: mx.where(fraction == 0, buffers[name], new) for name, new in changed.items()}
        return (more if sums is None else tree_map(mx.add, sums, more)), changed, by_state

    def _mask_empty(self, parts: Any, fraction: mx.array) -> Any:
        """Zero the sums of a batch of weight zero. A built-in loss is 0 there already, so do nothing."""
        return parts

    def _pure_update(self, old: dict[str, Tensors], counters: Any, sums: Any, lr: mx.array) -> Any:
        gradients, loss, fraction, metrics = sums
        counters, recipe = Counters(*counters), self._recipe
        doubled = [gradients[name][:rows] for name, rows in self._doubled_rows.items()]
        squares = [gradient.square().sum() for gradient in (*gradients.values(), *doubled)]
        norm = mx.sqrt(mx.stack(squares).sum())
        decision = recipe.rule.clip_and_check(mx, counters, loss=loss, fraction=fraction, norm=norm)
        gradients = {name: gradient / decision.divisor for name, gradient in gradients.items()}
        slots = {slot: old[slot] for slot in recipe.slots}
        weights, new = optimizer.update(
            recipe, self._layouts[WEIGHTS], old[WEIGHTS], slots, gradients, lr, counters.updates
        )
        new[WEIGHTS] = weights = double_bias_updates(mx, self._doubled_rows, old[WEIGHTS], weights)
        if recipe.ema_decay:
            ema_rate = 1 - recipe.ema_decay
            new[EMA] = {name: mean + ema_rate * (weights[name] - mean) for name, mean in old[EMA].items()}
        kept = tree_map(lambda before, after: mx.where(decision.apply, after, before), old, new)
        metrics = {name: total / fraction for name, total in metrics.items()}
        return kept, tuple(decision.counters), (decision.loss, decision.grad_norm, decision.apply, metrics)


def to_host(tensor: mx.array) -> Array:
    return np.array(tensor.astype(mx.float32))
