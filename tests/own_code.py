"""What a user's config names in `model.custom`: one regression for each framework, and its data."""

import numpy as np

from kits import Kit, shuffled_batches
from support import Runs


def for_torch(width, dropout=0.0, norm=True):
    nn = Kit("torch").nn
    return nn.Sequential(
        nn.Linear(3, width),
        nn.BatchNorm1d(width) if norm else nn.Identity(),
        nn.Dropout(dropout),
        nn.Linear(width, 1),
    )


def for_mlx(width, dropout=0.0, norm=True):
    nn = Kit("mlx").nn
    return nn.Sequential(
        nn.Linear(3, width),
        nn.BatchNorm(width) if norm else nn.Identity(),
        nn.Dropout(dropout),
        nn.Linear(width, 1),
    )


def for_jax(rngs, width, dropout=0.0, norm=True):
    from flax import nnx

    norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs) if norm else nnx.identity
    drop = nnx.Dropout(dropout, rngs=rngs)
    return nnx.Sequential(nnx.Linear(3, width, rngs=rngs), norm, drop, nnx.Linear(width, 1, rngs=rngs))


def loss(model, x, y):
    error = model(x) - y
    return (error**2).mean(), {"distance": abs(error).mean()}


def unreduced(model, x, y):
    return model(x) - y


def rows(count=20):
    x = np.random.RandomState(0).normal(size=(count, 3)).astype(np.float32)
    return {"features": x, "target": x.sum(1, keepdims=True)}


def rows_of_jax():
    import jax.numpy as jnp

    return {name: jnp.asarray(value) for name, value in rows().items()}


def ready_batches():
    return {"train": shuffled_batches(), "validation": shuffled_batches()}


def spent():
    return iter(list(shuffled_batches()))


CONFIG = """\
model:
  args: {width: 8}
  custom:
    data: own_code:rows
    torch: {model: "own_code:for_torch", loss: "own_code:loss"}
    jax: {model: "own_code:for_jax", loss: "own_code:loss"}
    mlx: {model: "own_code:for_mlx", loss: "own_code:loss"}
data: {dataflow: {bind: auto}}
optimizer: {learning_rate: 1e-2, warmup_steps: 2}
training: {max_steps: 8, log_interval: 1}
"""


class OwnRuns(Runs):
    def arguments(self, name, *overrides):
        (self.folder / "own.yaml").write_text(CONFIG)
        return [
            str(self.folder / "own.yaml"),
            f"output_dir={self.folder / name}",
            f"backend={self.backend}",
            *overrides,
        ]
