"""Trains a Flax NNX module. A whole step is one compiled function, which updates its state in place."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from unified_trainer.engine.protocol import EMA, WEIGHTS, Array, Batch, Engine, Step, StepResult
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.update_rule import Counters
from unified_trainer_jax import optimizer
from unified_trainer_jax.layout import Layout, Tensors

LossFunction = Callable[[Any, Mapping[str, Any], nnx.Rngs | None], tuple[jax.Array, jax.Array]]
"""Gives a batch's mean loss and its weight. Without random streams there is no dropout."""


class _State(NamedTuple):
    weights: Tensors
    ema: Tensors
    optimizer: optimizer.States
    counters: Counters


class JaxEngine(Engine):
    """`model` gives only the structure and may be abstract: the weights start as zeros."""

    def __init__(self, model: nnx.Module, loss: LossFunction, recipe: Recipe) -> None:
        self._layout = Layout(model)
        self._loss = loss
        self._recipe = recipe
        self._state = jax.jit(self._initial_state)()
        self._step = self._compile(self._pure_step, donate_argnums=0)
        self._evaluate = self._compile(self._pure_loss)

    def step(self, step: Step) -> StepResult:
        batches = jax.tree.map(lambda *arrays: np.stack(arrays), *step.draw.micro_batches)
        seeds = np.array([divmod(seed, 2**32) for seed in step.dropout_seeds], np.uint32)
        expected, rate = np.float32(step.draw.weight), np.float32(step.learning_rate)
        self._state, result = self._step(self._state, batches, seeds, expected, rate)
        return result

    def evaluate(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return self._evaluate(self._state.weights, batch)

    def gradients(self, batch: Batch) -> dict[str, Array]:
        gradients, _ = self._compile(jax.grad(self._pure_loss, has_aux=True))(self._state.weights, batch)
        return {name: self._layout.convert(name, np.array(value)) for name, value in gradients.items()}

    def read(self, group: str, name: str) -> Array:
        return self._layout.convert(name, np.asarray(self._holding(group, name)[name])).copy()

    def write(self, group: str, name: str, value: Array) -> None:
        # On a CPU the device array may share memory with its source, which a later step would overwrite.
        own = np.array(self._layout.convert(name, value), np.float32, order="C")
        self._holding(group, name)[name] = jax.device_put(own)

    def read_counters(self) -> Counters:
        return self._state.counters.on_host()

    def write_counters(self, counters: Counters) -> None:
        states = optimizer.with_count(self._state.optimizer, counters.updates)
        self._state = self._state._replace(optimizer=states, counters=_on_device(counters))

    def _holding(self, group: str, name: str) -> Tensors:
        if group == WEIGHTS:
            return self._state.weights
        return self._state.ema if group == EMA else optimizer.slot_holding(self._state.optimizer, group, name)

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def precise(*args: Any) -> Any:
            # By default, GPUs and TPUs multiply fp32 matrices with fewer bits.
            with jax.default_matmul_precision("highest" if self._recipe.precision == "fp32" else None):
                return function(*args)

        return jax.jit(precise, **options) if self._recipe.jit_compile else precise

    def _initial_state(self) -> _State:
        weights = {name: jnp.zeros(shape, jnp.float32) for name, shape in self._layout.shapes.items()}
        ema = jax.tree.map(jnp.zeros_like, weights) if self._recipe.ema_decay else {}
        counters = _on_device(self._recipe.rule.initial_counters())
        return _State(weights, ema, optimizer.initial_states(self._recipe, weights), counters)

    def _pure_loss(
        self, weights: Tensors, batch: Batch, rngs: nnx.Rngs | None = None
    ) -> tuple[jax.Array, jax.Array]:
        return self._loss(self._layout.merge(weights), batch, rngs)

    def _pure_step(
        self, state: _State, batches: Batch, seeds: jax.Array, expected: jax.Array, rate: jax.Array
    ) -> tuple[_State, StepResult]:
        def objective(weights: Tensors, batch: Batch, seed: jax.Array) -> tuple[jax.Array, Any]:
            rngs = nnx.Rngs(jax.random.wrap_key_data(seed, impl="threefry2x32"))
            mean, weight = self._pure_loss(weights, batch, rngs)
            share = weight / expected
            return mean * (share * state.counters.loss_scale), (mean * share, share)

        differentiate = functools.partial(jax.grad(objective, has_aux=True), state.weights)
        gradients, (loss, share) = _sum_over(differentiate, batches, seeds)
        verdict = self._recipe.rule.judge(
            jnp, state.counters, loss=loss, share=share, norm=optax.tree.norm(gradients)
        )
        gradients = jax.tree.map(lambda gradient: gradient / verdict.divisor, gradients)
        weights, states = optimizer.update(self._recipe, state.weights, state.optimizer, gradients, rate)
        pull = 1 - (self._recipe.ema_decay or 0)
        ema = {name: average + pull * (weights[name] - average) for name, average in state.ema.items()}
        weights, ema, states = optax.tree.where(verdict.apply, (weights, ema, states), state[:3])
        return _State(weights, ema, states, verdict.counters), StepResult(verdict.loss, verdict.grad_norm)


def _on_device(counters: Counters) -> Counters:
    return Counters(jnp.int32(counters.updates), jnp.float32(counters.loss_scale), jnp.int32(counters.streak))


def _sum_over(function: Callable[..., Any], batches: Batch, seeds: jax.Array) -> Any:
    """The sum of the function's results over the first axis, with one micro-batch in memory at a time."""
    first = jax.tree.map(lambda stacked: stacked[0], (batches, seeds))
    if len(seeds) == 1:
        return function(*first)

    def add(total: Any, arguments: Any) -> tuple[Any, None]:
        return optax.tree.add(total, function(*arguments)), None

    return jax.lax.scan(add, optax.tree.zeros_like(jax.eval_shape(function, *first)), (batches, seeds))[0]
