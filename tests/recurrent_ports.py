"""One sequence model for each framework: a recurrent layer, and a head on its outputs."""

import flax.linen as linen
import jax
import mlx.nn as mn
import numpy as np
from flax import nnx
from torch import nn

INPUTS, WIDTH = 3, 4


class ForTorch(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = getattr(nn, kind)(INPUTS, WIDTH, num_layers=2, batch_first=True)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class ForMlx(mn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = [getattr(mn, kind)(inputs, WIDTH) for inputs in (INPUTS, WIDTH)]
        self.head = mn.Linear(WIDTH, 1)

    def __call__(self, x):
        for layer in self.rnn:
            x = layer(x)[0] if isinstance(layer, mn.LSTM) else layer(x)
        return self.head(x)


class ForNnx(nnx.Module):
    def __init__(self, kind, rngs):
        cells = (getattr(nnx, f"{kind}Cell")(inputs, WIDTH, rngs=rngs) for inputs in (INPUTS, WIDTH))
        self.rnn = nnx.Sequential(*map(nnx.RNN, cells))
        self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.rnn(x))


class LinenGru(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(2):
            x = linen.RNN(linen.GRUCell(WIDTH))(x)
        return linen.Dense(1, name="head")(x)


def for_linen(kind, seed):
    return LinenGru().init(jax.random.key(seed), np.zeros((1, 2, INPUTS), np.float32))


def linen_loss(variables, x, y):
    return loss(lambda x: LinenGru().apply(variables, x), x, y)


def loss(model, x, y):
    return ((model(x) - y) ** 2).mean()


def rows():
    x = np.random.RandomState(0).normal(size=(16, 3, INPUTS)).astype(np.float32)
    return x, x[..., :1].cumsum(1) + 2


CONFIG = """\
model:
  args: {kind: LSTM}
  custom:
    data: recurrent_ports:rows
    torch: {model: "recurrent_ports:ForTorch", loss: "recurrent_ports:loss"}
    jax: {model: "recurrent_ports:ForNnx", loss: "recurrent_ports:loss"}
    mlx: {model: "recurrent_ports:ForMlx", loss: "recurrent_ports:loss"}
optimizer: {learning_rate: 3e-2, warmup_steps: 0, weight_decay: 0.1}
training: {max_steps: 8, batch_size: 8, log_interval: 1, ema_decay: 0.5}
"""
