"""The same tiny models on MLX and torch, so that one test serves both `fit`s."""

import importlib
from importlib.util import find_spec

import numpy as np

from unified_trainer import Data

INSTALLED = [name for name in ("jax", "mlx", "torch") if find_spec(name)]


class Kit:
    def __init__(self, name):
        self.name, self.package = name, importlib.import_module(f"unified_trainer_{name}")
        self.Trainer = self.package.Trainer
        self.is_mlx = name == "mlx"
        self.xp = importlib.import_module("mlx.core" if self.is_mlx else "torch")
        self.nn = importlib.import_module(f"{name}.nn")
        self.optim = importlib.import_module("mlx.optimizers" if self.is_mlx else "torch.optim")

    def seed(self, seed):
        (self.xp.random.seed if self.is_mlx else self.xp.manual_seed)(seed)

    def optimizer(self, model, name="SGD", rate=0.1, **options):
        return getattr(self.optim, name)(*[model.parameters()] * (not self.is_mlx), rate, **options)

    def one_weight(self):
        model = self.nn.Linear(1, 1, bias=False)
        model.weight = self.xp.ones((1, 1)) if self.is_mlx else self.nn.Parameter(self.xp.ones(1, 1))
        return model

    def linear(self, loss=lambda model, x: (model.weight[0, 0] * x).mean(), rate=0.1, **options):
        """w = 1, the loss is mean(w x), and SGD."""
        model = self.one_weight()
        return self.Trainer(model, self.optimizer(model, rate=rate), loss, **options)

    def noisy(self, seed=0, **options):
        """Dropout, batch norm, AdamW, clipping and a schedule."""
        self.seed(seed)
        nn = self.nn
        norm = nn.BatchNorm(8) if self.is_mlx else nn.BatchNorm1d(8)
        model = nn.Sequential(nn.Linear(3, 8), norm, nn.Dropout(0.5), nn.Linear(8, 1))
        if self.is_mlx:
            optimizer = self.optim.AdamW(self.optim.exponential_decay(0.05, 0.99), bias_correction=True)
        else:
            optimizer = self.optimizer(model, "AdamW", 0.05)
            options["scheduler"] = self.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return self.Trainer(
            model, optimizer, lambda model, x, y: ((model(x) - y) ** 2).mean(), 1.0, **options
        )

    def tensors(self, model):
        if self.is_mlx:
            named = importlib.import_module("mlx.utils").tree_flatten(model.parameters())
        else:
            named = model.state_dict().items()
        return {name: value.tolist() for name, value in named}


def shuffled_batches():
    x = np.random.RandomState(0).normal(size=(22, 3)).astype(np.float32)
    return Data.from_(list(zip(x, x.sum(1, keepdims=True), strict=True))).shuffle().batch(8)


def batches(*values):
    return [np.array(value, np.float32).reshape(-1) for value in values]
