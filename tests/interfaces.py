"""One run, described once, through a config, the JAX `Trainer` and `fit`.

The model is one weight w = 1, the loss is mean(w x), and SGD steps by 0.1, so all numbers follow by hand.
"""

import itertools
import json
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kits import Kit, batches
from unified_trainer import load_config, train

_DATA = {}


class Stream:
    """A loader without a length, which starts anew whenever it is iterated. It can signal at a value."""

    def __init__(self, values=None, signal_at=None):
        self._values, self._signal_at = values, signal_at

    def __iter__(self):
        for value in itertools.count(1) if self._values is None else self._values:
            if value == self._signal_at:
                signal.raise_signal(signal.SIGTERM)
            yield np.float32([value])


def loss(model, x):
    w = (model["weight"] if isinstance(model, dict) else model.weight)[0, 0]
    return (w * x).mean(), {"x": x.mean(), "accuracy": 1 - w, "mse": w + 0}


def for_jax():
    return {"weight": np.ones((1, 1), np.float32)}


def for_torch():
    return Kit("torch").one_weight()


def for_mlx():
    return Kit("mlx").one_weight()


def data():
    return _DATA


@dataclass
class Interface:
    """`train` validates and saves after each epoch, and returns what a user gets to look at."""

    backend: str
    folder: Path
    best: float | None = None

    def column(self, name, folder=None):
        lines = ((folder or self.folder) / "metrics.jsonl").read_text().splitlines()
        return [row[name] for row in map(json.loads, lines) if name in row]


class Config(Interface):
    def train(self, loader, steps, *, limit=None, monitor="loss", resume=False, progress=False):
        _DATA.update(train=loader, validation=batches(1))
        code = self.backend.replace("lightning", "torch")
        port = {"model": f"interfaces:for_{code}", "loss": "interfaces:loss"}
        settings = {
            "output_dir": str(self.folder),
            "backend": self.backend,
            "model": {"custom": {"data": "interfaces:data", code: port}},
            "data": {"dataflow": {"limit": limit}},
            "optimizer": {
                "name": "sgd",
                "learning_rate": 0.1,
                "schedule": "constant",
                "warmup_steps": 0,
                "max_grad_norm": None,
            },
            "training": {"max_steps": steps, "log_interval": 1},
            "evaluation": {"eval_steps": "epoch", "metric_for_best_model": monitor},
            "checkpoint": {"save_steps": "epoch"},
        }
        (file := self.folder.with_suffix(".json")).write_text(json.dumps(settings))
        result = train(load_config(file), progress=progress is not False)
        self.best = result.best_metric
        return result


class JaxTrainer(Interface):
    def train(self, loader, steps, *, limit=None, monitor="loss", resume=False, progress=False):
        import optax

        from unified_trainer_jax import DatasetConfig, Trainer, TrainingConfig

        settings = TrainingConfig(
            steps,
            optimizer=optax.sgd(0.1),
            log_interval=1,
            output_dir=self.folder,
            save_at_end=True,
            eval_strategy="epoch",
            metric_for_best_model=monitor,
        )
        loaders = DatasetConfig(loader, batches(1))
        trainer = Trainer(for_jax(), settings, loaders, loss_fn=loss, limit=limit, progress=progress)
        trainer.train("latest" if resume else None)
        self.best = trainer.best_metric
        return trainer.log_history


class Fit(Interface):
    def train(self, loader, steps, *, limit=None, monitor="loss", resume=False, progress=False):
        report = (
            Kit(self.backend)
            .linear(loss)
            .fit_report(
                loader,
                max_steps=steps,
                limit=limit,
                validation_data=batches(1),
                monitor=None if monitor == "loss" else f"val_{monitor}",
                output_dir=self.folder,
                log_interval=1,
                resume_from="latest" if resume else None,
                progress=progress,
            )
        )
        self.best = report["best_metric"]
        return report


TRAINERS = {"jax": JaxTrainer, "torch": Fit, "mlx": Fit}
