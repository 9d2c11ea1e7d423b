"""One sequence model for each framework: a recurrent layer, and a head on its outputs."""

import flax.linen as linen
import jax
import mlx.nn as mn
import mlx.optimizers
import numpy as np
from flax import nnx
from torch import nn

import unified_trainer_jax
import unified_trainer_mlx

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


class TwiceForMlx(mn.Module):
    """It uses one layer under two names."""

    def __init__(self, kind):
        super().__init__()
        self.first = self.again = mn.Linear(INPUTS, INPUTS)

    def __call__(self, x):
        return self.again(self.first(x))


class TwiceForTorch(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first = self.again = nn.Linear(INPUTS, INPUTS)

    def forward(self, x):
        return self.again(self.first(x))


def mlx_trainer():
    return unified_trainer_mlx.Trainer(ForMlx("GRU"), mlx.optimizers.Adam(3e-2), loss)


def one_step_of_a_cell(cell, x, y):
    return loss(lambda x: cell((x[:, 1, :1], x[:, 2, :1]), x[:, 0])[1], x, y[:, 0])


def jax_trainer(steps, **options):
    return unified_trainer_jax.Trainer(
        nnx.LSTMCell(INPUTS, 1, rngs=nnx.Rngs(0)),
        unified_trainer_jax.TrainingConfig(max_steps=steps, learning_rate=3e-2, ema_decay=0.5, **options),
        unified_trainer_jax.DatasetConfig([rows()]),
        loss_fn=lambda model, batch: one_step_of_a_cell(model, *batch),
        checkpoint_format="safetensors",
    )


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
