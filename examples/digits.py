"""A classifier for scikit-learn's digits on JAX, MLX and torch, through one dataflow profile.

Usage: python examples/digits.py [jax] [mlx] [torch]
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

from unified_trainer import Data, Dataflow

EPOCHS = 10

digits = load_digits()
images = digits.data.astype(np.float32)
samples = [{"image": image, "label": label} for image, label in zip(images, digits.target, strict=True)]
train = Data.from_(samples[:1504]).shuffle(seed=0).batch(32)
validation = Data.from_(samples[1504:]).batch(128)

flow = Dataflow().register_collate("pixels", {"x": lambda batch: batch["image"] / 16, "y": "label"})
flow.register_dataflow("digits", train={"collate": "pixels"})
profile = flow.use_dataflow("digits")


def on_jax() -> float:
    import optax
    from flax import nnx

    from unified_trainer_jax import DatasetConfig, Trainer, TrainingConfig

    rngs = nnx.Rngs(0)
    trainer = Trainer(
        nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs)),
        TrainingConfig(max_steps=47 * EPOCHS, learning_rate=1e-2),
        DatasetConfig(train, validation),
        loss_fn=lambda model, x, y: optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean(),
        compute_metrics=lambda model, x, y: {"accuracy": (model(x).argmax(1) == y).mean()},
        **profile,
    )
    trainer.train()
    return trainer.evaluate()["eval_accuracy"]


def on_mlx() -> float:
    from unified_trainer_mlx import Trainer  # Before MLX, which then gets a fast BLAS on Linux.

    # isort: split
    import mlx.core as mx
    import mlx.nn as nn
    import mlx.optimizers as optim

    def loss(model: nn.Module, x: mx.array, y: mx.array) -> tuple[mx.array, dict[str, mx.array]]:
        logits = model(x)
        return nn.losses.cross_entropy(logits, y).mean(), {"accuracy": (logits.argmax(1) == y).mean()}

    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    trainer = Trainer(model, optim.Adam(1e-2, bias_correction=True), loss, compile=True)
    report = trainer.fit_report(train, epochs=EPOCHS, validation_data=validation, **profile)
    return report["epochs"][-1]["val_metrics"]["accuracy"]


def on_torch() -> float:
    import torch
    from torch import Tensor, nn

    from unified_trainer_torch import Trainer

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits = model(x)
        return nn.functional.cross_entropy(logits, y), {"accuracy": (logits.argmax(1) == y).float().mean()}

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    trainer = Trainer(model, torch.optim.Adam(model.parameters(), 1e-2), loss)
    report = trainer.fit_report(train, epochs=EPOCHS, validation_data=validation, **profile)
    return report["epochs"][-1]["val_metrics"]["accuracy"]


if __name__ == "__main__":
    frameworks = {"jax": on_jax, "mlx": on_mlx, "torch": on_torch}
    for name in sys.argv[1:] or frameworks:
        print(f"{name}: accuracy {frameworks[name]():.3f}")
