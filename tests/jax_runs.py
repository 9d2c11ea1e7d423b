"""Small runs of the JAX `Trainer`, for tests and for the processes that they start."""

import jax
import numpy as np
import optax
from flax import nnx

from kits import batches
from unified_trainer_jax import DatasetConfig, Trainer, TrainingConfig

_ARGUMENTS = (
    "callbacks",
    "compute_metrics",
    "finalize_metrics",
    "loss_has_aux",
    "patience",
    "checkpoint_format",
)
_DATA = ("validation_dataloader", "batch_sharding", "prefetch_size")


def build(model, loss, data, **settings):
    """Each setting goes where it belongs."""
    own, loaders = (
        {key: settings.pop(key) for key in keys if key in settings} for keys in (_ARGUMENTS, _DATA)
    )
    return Trainer(model, TrainingConfig(**settings), DatasetConfig(data, **loaders), loss_fn=loss, **own)


def linear(*values, model=None, loss=lambda model, x: (model["w"] * x).mean(), data=None, **settings):
    """w = 1, the loss is mean(w x), and SGD at 0.1."""
    settings = {"optimizer": optax.sgd(0.1), "log_interval": 1} | settings
    return build(model or {"w": np.float32(1)}, loss, batches(*values) if data is None else data, **settings)


def trained(*values, **settings):
    (trainer := linear(*values, **settings)).train()
    return trainer


def w(trainer):
    return float(trainer.model["w"])


def logged(trainer, key):
    return [row[key] for row in trainer.log_history if key in row]


def untimed(trainer):
    return [
        {key: value for key, value in row.items() if key != "seconds_per_step"} for row in trainer.log_history
    ]


def noisy_model(seed=0):
    rngs = nnx.Rngs(seed)
    layers = (nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    return nnx.Sequential(*layers, nnx.Linear(8, 1, rngs=rngs))


def squared_error(model, x, y):
    return ((model(x) - y) ** 2).mean()


def values(model):
    return [leaf.tolist() for leaf in jax.tree.leaves(nnx.state(model, (nnx.Param, nnx.BatchStat)))]
