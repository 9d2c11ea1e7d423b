"""A model on each real engine whose numbers can be worked out by hand.

Its parameters all start at 1. The loss is the mean of w * x over the entries that `counts` marks, so the
gradient of w is the mean of those x. The bias and the gain get a zero gradient, or NaN where `root` is 0.
"""

import numpy as np

from unified_trainer.config.schema import OptimizerConfig, TrainingConfig
from unified_trainer.engine.layout import TensorLayout, TensorSpec
from unified_trainer.engine.protocol import WEIGHTS, LossOutput, StepBatch, TensorState
from unified_trainer.engine.recipe import Recipe
from unified_trainer.loggers.base import Logger
from unified_trainer.loggers.recorder import RunRecorder
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.models.parameter import Parameter

W, BIAS, GAIN = "layer.weight", "layer.bias", "odd_gain"
SHAPES = {W: (1, 1), BIAS: (1,), GAIN: (1,)}


def _mean(xp, outputs, batch, gain):
    count = batch["counts"].sum()
    mean = (outputs[:, 0] * batch["counts"]).sum() / xp.clip(count, 1, None)
    return LossOutput(mean + 0 * xp.sqrt(gain * batch["root"]).sum(), count)


def _torch(recipe, dropout, engine_class=None):
    import torch

    from unified_trainer_torch.engine import TorchEngine

    model = torch.nn.Module()
    model.layer, model.odd_gain = torch.nn.Linear(1, 1), torch.nn.Parameter(torch.ones(1))

    def loss(model, batch):
        outputs = batch["x"] * model.layer.weight + 0 * model.layer.bias
        return _mean(
            torch, torch.nn.functional.dropout(outputs, dropout, model.training), batch, model.odd_gain
        )

    return (engine_class or TorchEngine)(model, loss, recipe)


def _lightning(recipe, dropout):
    from unified_trainer_lightning.fit import fit
    from unified_trainer_torch.engine import TorchEngine

    return _torch(recipe, dropout, type("Engine", (TorchEngine,), {"drive": fit}))


def _jax(recipe, dropout):
    import jax.numpy as jnp
    from flax import nnx

    from unified_trainer_jax.engine import RecipeEngine
    from unified_trainer_jax.model_graph import split_model

    class Model(nnx.Module):
        def __init__(self):
            self.layer, self.odd_gain = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.Param(jnp.ones(1))

    def loss(model, batch, key, train):
        outputs = batch["x"] * model.layer.kernel[...] + 0 * model.layer.bias[...]
        outputs = nnx.Dropout(dropout)(outputs, deterministic=not train, rngs=key)
        return _mean(jnp, outputs, batch, model.odd_gain[...])

    parts = split_model(model := Model())
    return RecipeEngine(parts, model, loss, recipe.with_native_names(parts.layout))


def _mlx(recipe, dropout):
    import mlx.core as mx
    import mlx.nn as nn

    from unified_trainer_mlx.engine import MlxEngine

    model = nn.Module()
    model.layer, model.odd_gain, model.dropout = nn.Linear(1, 1), mx.ones(1), nn.Dropout(dropout)

    def loss(model, batch):
        outputs = model.dropout(batch["x"] * model.layer.weight + 0 * model.layer.bias)
        return _mean(mx, outputs, batch, model.odd_gain)

    return MlxEngine(model, loss, recipe)


def batch(*values, size=None, root=1.0):
    """The values, filled up to `size` with entries that do not count."""
    size = size or len(values)
    x = np.array([*values, *[7.0] * (size - len(values))], np.float32)[:, None]
    counts = (np.arange(size) < len(values)).astype(np.float32)
    return {"x": x, "counts": counts, "root": np.array([root], np.float32)}


def draw(*batches, weight=None, **fields):
    return StepBatch(batches, weight or float(sum(batch["counts"].sum() for batch in batches)), **fields)


class Rows(Logger):
    def __init__(self):
        self.rows = []

    def log(self, row):
        self.rows.append(row)


class Arrays(TensorState):
    """Weights with no framework."""

    def __init__(self, **arrays):
        self.arrays = arrays

    def layouts(self):
        return {
            WEIGHTS: TensorLayout(
                {name: TensorSpec(one.shape, one.dtype.name) for name, one in self.arrays.items()}
            )
        }

    def get(self, group, name):
        return self.arrays[name]


class Toy:
    def __init__(self, backend, *, dropout=0.0, training=None, **optimizer):
        optimizer = OptimizerConfig(**{"name": "sgd", "max_grad_norm": None} | optimizer)
        self.recipe = Recipe.create(
            [Parameter(*entry) for entry in SHAPES.items()], optimizer, TrainingConfig(**training or {})
        )
        build = {"torch": _torch, "lightning": _lightning, "jax": _jax, "mlx": _mlx}[backend]
        self.engine = build(self.recipe, dropout)
        for group in self.recipe.weight_groups:
            for name, shape in SHAPES.items():
                self.engine.write(group, name, np.ones(shape, np.float32))
        self.state = LoopState()

    def run(self, *draws, rate=0.1, log_interval=1):
        """Run more steps, through the backend's own driver, and return their rows."""
        schedule = rate if callable(rate) else lambda _: rate
        plan = Plan(0, schedule, self.state.step + len(draws), log_interval=log_interval)
        rows = Rows()
        self.state = Loop(
            self.engine, draws, plan, self.state, listener=RunRecorder(self.engine, "toy", [rows])
        ).run()
        return rows.rows

    def value(self, name=W, group=WEIGHTS):
        return self.engine.read(group, name).item()
