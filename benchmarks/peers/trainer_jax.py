"""The JAX `Trainer`, a bare jitted loop, and Keras 3."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import optax
from flax import nnx
from small_mlp import BATCHES, LOG_INTERVAL, MAX_NORM, RATE, ROWS, SIZES, X, Y, race

from unified_trainer_jax import DatasetConfig, Trainer, TrainingConfig


def new_model() -> nnx.Module:
    first, second, third = (nnx.Linear(*size, rngs=nnx.Rngs(0)) for size in SIZES)
    return nnx.Sequential(first, nnx.relu, second, nnx.relu, third)


def loss(model: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


def ours() -> Callable[[], None]:
    config = TrainingConfig(optimizer=optax.adam(RATE), max_grad_norm=MAX_NORM, log_interval=LOG_INTERVAL)
    return Trainer(new_model(), config, DatasetConfig(BATCHES), loss_fn=loss).train


def bare() -> Callable[[], None]:
    """With flat, donated state. It clips, skips what is not finite, and reads the losses every ten steps."""
    graph, weights = nnx.split(new_model())
    optimizer = optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.adam(RATE))
    state, structure = jax.tree.flatten((weights, optimizer.init(weights)))

    @partial(jax.jit, donate_argnums=0)
    def step(old: list[jax.Array], x: jax.Array, y: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        weights, slots = structure.unflatten(old)
        value, gradients = jax.value_and_grad(lambda weights: loss(nnx.merge(graph, weights), x, y))(weights)
        updates, slots = optimizer.update(gradients, slots, weights)
        new = jax.tree.leaves((optax.apply_updates(weights, updates), slots))
        finite = jnp.isfinite(value) & jnp.isfinite(optax.tree.norm(gradients))
        return [jnp.where(finite, *both) for both in zip(new, old, strict=True)], value

    def epoch() -> None:
        window, log = [], []
        for x, y in BATCHES:
            state[:], value = step(state, x, y)
            window.append(value)
            if len(window) == LOG_INTERVAL:
                log.append(sum(map(float, window)) / LOG_INTERVAL)
                window.clear()

    return epoch


def keras_fit(**options: int) -> Callable[[], object]:
    layers = [keras.layers.Dense(width, "relu" if width > 10 else None) for _, width in SIZES]
    model = keras.Sequential([keras.Input((64,)), *layers])
    optimizer = keras.optimizers.Adam(RATE, global_clipnorm=MAX_NORM)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return lambda: model.fit(X, Y, ROWS, shuffle=False, verbose=0)


race(
    {
        "ours": ours(),
        "a bare jitted loop": bare(),
        "Keras `fit`": keras_fit(),
        "Keras `fit`, 10 steps an execution": keras_fit(steps_per_execution=LOG_INTERVAL),
    }
)
