"""Trains an MLX module, with two compiled functions: one differentiates a micro-batch, and one updates."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map, tree_unflatten

from unified_trainer.engine.protocol import EMA, WEIGHTS, Array, Batch, Engine, Step, StepResult
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.update_rule import Counters
from unified_trainer_mlx import optimizer
from unified_trainer_mlx.optimizer import Tensors

LossFunction = Callable[[Any, Mapping[str, mx.array]], tuple[mx.array, mx.array]]
"""Gives a batch's mean loss and its weight."""


class MlxEngine(Engine):
    """The engine holds the weights, and lends them to the module for each call."""

    _counters: Counters

    def __init__(self, model: nn.Module, loss: LossFunction, recipe: Recipe) -> None:
        self._model = model
        self._loss = loss
        self._recipe = recipe
        weights = dict(tree_flatten(model.trainable_parameters()))
        self._tensors: dict[str, Tensors] = {group: dict(weights) for group in recipe.weight_groups}
        self._tensors |= {slot: tree_map(mx.zeros_like, weights) for slot in recipe.slots}
        self.write_counters(recipe.rule.initial_counters())
        self._shapes: object = None
        # Without the random state, a compiled function would use the same dropout masks for ever.
        self._differentiate = self._compile(
            self._pure_gradients, inputs=mx.random.state, outputs=mx.random.state
        )
        self._update = self._compile(self._pure_update)
        self._evaluate = self._compile(self._pure_loss)

    def step(self, step: Step) -> StepResult:
        self._drop_cache_on_new_shapes(step.draw.micro_batches[0])
        expected, sums = mx.array(step.draw.weight, mx.float32), None
        for batch, seed in zip(step.draw.micro_batches, step.dropout_seeds, strict=True):
            if sums is not None:
                mx.async_eval(sums)  # Left lazy, all micro-batches could be in memory at once.
            mx.random.seed(seed)
            sums = self._differentiate(
                self._tensors[WEIGHTS], on_device(batch), self._counters.loss_scale, expected, sums
            )
        rate = mx.array(step.learning_rate, mx.float32)
        self._tensors, counters, result = self._update(self._tensors, tuple(self._counters), sums, rate)
        self._counters = Counters(*counters)
        del sums  # MLX reuses a buffer in place only if nothing else holds it.
        mx.async_eval(self._tensors, counters, result)
        return StepResult(*result)

    def evaluate(self, batch: Batch) -> tuple[mx.array, mx.array]:
        return self._evaluate(self._tensors[WEIGHTS], on_device(batch))

    def gradients(self, batch: Batch) -> dict[str, Array]:
        gradients = mx.grad(lambda weights: self._pure_loss(weights, on_device(batch))[0])(
            self._tensors[WEIGHTS]
        )
        mx.eval(gradients)
        return tree_map(to_host, gradients)

    def read(self, group: str, name: str) -> Array:
        return to_host(self._tensors[group][name])

    def write(self, group: str, name: str, value: Array) -> None:
        self._tensors[group][name] = mx.array(value, mx.float32)

    def read_counters(self) -> Counters:
        return self._counters.on_host()

    def write_counters(self, counters: Counters) -> None:
        self._counters = Counters(*map(mx.array, counters))

    def _compile(self, function: Callable[..., Any], **captured: Any) -> Callable[..., Any]:
        return mx.compile(function, **captured) if self._recipe.jit_compile else function

    def _drop_cache_on_new_shapes(self, batch: Batch) -> None:
        """MLX keeps freed buffers by size, so each new batch shape would add a set of its own."""
        shapes = [array.shape for array in batch.values()]
        if shapes != self._shapes:
            mx.clear_cache()
        self._shapes = shapes

    @contextmanager
    def _module(self, weights: Tensors, *, training: bool = False) -> Iterator[Any]:
        """The module with these weights. Afterwards it holds none, so they are not kept alive twice."""
        self._model.train(training)
        self._model.update(tree_unflatten(list(weights.items())))
        try:
            yield self._model
        finally:
            self._model.apply(lambda weight: mx.zeros(weight.shape))

    def _pure_loss(
        self, weights: Tensors, batch: Tensors, training: bool = False
    ) -> tuple[mx.array, mx.array]:
        with self._module(weights, training=training) as model:
            return self._loss(model, batch)

    def _pure_gradients(
        self, weights: Tensors, batch: Tensors, scale: mx.array, expected: mx.array, sums: Any
    ) -> Any:
        """Adds a micro-batch's gradients, loss and share to the sums."""

        def objective(weights: Tensors) -> tuple[mx.array, mx.array, mx.array]:
            mean, weight = self._pure_loss(weights, batch, training=True)
            share = weight / expected
            return mean * (share * scale), mean * share, share

        (_, loss, share), gradients = mx.value_and_grad(objective)(weights)
        return (gradients, loss, share) if sums is None else tree_map(mx.add, sums, (gradients, loss, share))

    def _pure_update(self, old: dict[str, Tensors], counters: Any, sums: Any, rate: mx.array) -> Any:
        (gradients, loss, share), counters, recipe = sums, Counters(*counters), self._recipe
        norm = mx.sqrt(mx.stack([gradient.square().sum() for gradient in gradients.values()]).sum())
        verdict = recipe.rule.judge(mx, counters, loss=loss, share=share, norm=norm)
        gradients = {name: gradient / verdict.divisor for name, gradient in gradients.items()}
        slots = {slot: old[slot] for slot in recipe.slots}
        weights, new = optimizer.update(recipe, old[WEIGHTS], slots, gradients, rate, counters.updates)
        new[WEIGHTS] = weights
        if recipe.ema_decay:
            pull = 1 - recipe.ema_decay
            new[EMA] = {
                name: average + pull * (weights[name] - average) for name, average in old[EMA].items()
            }
        kept = tree_map(lambda before, after: mx.where(verdict.apply, after, before), old, new)
        return kept, tuple(verdict.counters), (verdict.loss, verdict.grad_norm)


def on_device(batch: Batch) -> Tensors:
    return {name: mx.array(array) for name, array in batch.items()}


def to_host(tensor: mx.array) -> Array:
    return np.array(tensor.astype(mx.float32))
