"""Right and wrong ports of one classifier of small images, with its losses and data."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn as mn
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn

from support import Runs

CLASSES = 4


class ForTorch(nn.Module):
    """Its head starts at zero, so the first losses are at chance whatever the rest computes."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(0.2)
        self.head = nn.Linear(12, CLASSES)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(self.drop(self.flatten(self.norm(self.conv(x[:, None])).relu())))

    def flatten(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


class ChannelsFirst(ForTorch):
    def flatten(self, x):
        return x.flatten(1)


class Counting(ForTorch):
    """Each forward pass changes it, in evaluation mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.seen += 1
        self.calls += 1
        return super().forward(x) * (1 + (self.seen + self.calls) / 100)


class ForMlx(mn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = mn.Conv2d(1, 3, 3), mn.BatchNorm(3), mn.Dropout(0.2)
        self.head = mn.Linear(12, CLASSES)

    def __call__(self, x):
        return self.head(self.drop(mn.relu(self.norm(self.conv(x[..., None]))).flatten(1)))


def sharing_an_array():
    model = ForMlx()
    model.norm.bias = model.conv.bias
    return model


class ForJax(nnx.Module):
    def __init__(self, rngs, dtype=None):
        self.conv = nnx.Conv(1, 3, (3, 3), padding="VALID", dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(3, momentum=0.9, rngs=rngs)
        self.drop, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(12, CLASSES, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.conv(x[..., None]))).reshape(len(x), -1)))


def for_jax_in_bf16(rngs):
    return ForJax(rngs, jnp.bfloat16)


def torch_loss(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def mlx_loss(model, x, y):
    return mn.losses.cross_entropy(model(x), y).mean()


def jax_loss(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x).astype(jnp.float32), y).mean()


def smoothed_mlx_loss(model, x, y):
    return mn.losses.cross_entropy(model(x), y, label_smoothing=0.1).mean()


def noisy_torch_loss(model, x, y):
    return torch_loss(model, x + 0.2 * torch.randn_like(x) + 0.01 * np.random.rand(), y)


def noisy_mlx_loss(model, x, y):
    return mlx_loss(model, x + 0.2 * mx.random.normal(x.shape), y)


def noisy_jax_loss(model, x, y, rng):
    return jax_loss(model, x + 0.2 * jax.random.normal(rng, x.shape), y)


def loud_torch_loss(model, x, y):
    return torch_loss(model, x + 0.5 * torch.randn_like(x), y)


def loud_mlx_loss(model, x, y):
    return mlx_loss(model, x + 0.5 * mx.random.normal(x.shape), y)


def tiny_torch_loss(model, x, y):
    return 1e-7 * torch_loss(model, x, y)


def tiny_mlx_loss(model, x, y):
    return 1e-7 * mlx_loss(model, x, y)


def only_for_training(model, x, y):
    assert model.training
    return torch_loss(model, x, y)


def rows(first=0):
    random, labels = np.random.RandomState(first), np.arange(48) % CLASSES
    patterns = random.normal(size=(CLASSES, 4, 4))
    return (patterns[labels] + 0.1 * random.normal(size=(48, 4, 4))).astype(np.float32), labels


class Augmenting:
    """An indexed data set with a generator of its own."""

    def __init__(self):
        (self.x, self.y), self.random = rows(), np.random.RandomState(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + np.float32(self.random.rand()), self.y[row]


def loader():
    return torch.utils.data.DataLoader(list(zip(*rows(), strict=True)), batch_size=16, shuffle=True)


def stream():
    """Return an endless iterator that can be read only once."""
    (x, y), random = rows(), np.random.RandomState(0)
    return ((x[chosen], y[chosen]) for chosen in iter(lambda: random.permutation(48)[:16].tolist(), None))


CONFIG = """\
model:
  custom:
    data: probed_ports:rows
    torch: {model: "probed_ports:ForTorch", loss: "probed_ports:torch_loss"}
    jax: {model: "probed_ports:ForJax", loss: "probed_ports:jax_loss"}
    mlx: {model: "probed_ports:ForMlx", loss: "probed_ports:mlx_loss"}
optimizer: {learning_rate: 3e-2, warmup_steps: 0}
training: {max_steps: 8, log_interval: 1}
"""


class ProbedRuns(Runs):
    def arguments(self, name, *overrides):
        (self.folder / "own.yaml").write_text(CONFIG)
        eager = [] if "backend=jax" in overrides else ["training.jit_compile=false"]  # MLX would run g++.
        return [str(self.folder / "own.yaml"), f"output_dir={self.folder / name}", *eager, *overrides]
