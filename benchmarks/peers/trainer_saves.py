"""The seconds from the end of a step that saves 504 MB to the next batch's turn, in the JAX `Trainer`."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from small_mlp import report

from unified_trainer_jax import DatasetConfig, Trainer, TrainingConfig


def held_up(storage: str, *, background: bool) -> float:
    """The loader notes when it is asked for a batch, and the log when the step before the save has ended."""
    times = []

    def batches() -> Iterator[np.ndarray]:
        for _ in range(3):
            times.append(time.perf_counter())
            yield np.ones((1, 2048), np.float32)

    def loss(model: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return sum((x @ layer).mean() for layer in model.values())

    class Clock:
        def on_log(self, trainer: Trainer, logs: object) -> None:
            times.append(time.perf_counter())

    # 42 million weights, and Adam's two moments for each
    model = {f"layer{n}": jax.random.normal(jax.random.key(n), (2048, 2048)) for n in range(10)}
    with tempfile.TemporaryDirectory() as folder:
        config = TrainingConfig(log_interval=2, output_dir=folder, save_steps=2, save_async=background)
        data = DatasetConfig(batches(), prefetch_size=0)
        Trainer(model, config, data, loss_fn=loss, callbacks=Clock(), checkpoint_format=storage).train()
    return times[3] - times[2]


held_up("orbax", background=False)  # Imports
report(
    {
        f"{storage} {way}": partial(held_up, storage, background=way == "background")
        for storage in ("orbax", "safetensors")
        for way in ("blocking", "background")
    }
)
