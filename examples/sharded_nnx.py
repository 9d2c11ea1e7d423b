"""An NNX model with dropout and batch norm, with its weights and its batches split over two devices.

Usage: python examples/sharded_nnx.py. Run it again, and it goes on from its checkpoint.
"""

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

from unified_trainer import Data
from unified_trainer_jax import DatasetConfig, Trainer, TrainingConfig

jax.config.update("jax_num_cpu_devices", 2)
mesh = Mesh(np.array(jax.devices("cpu")), ("data",))


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


model = Classifier(nnx.Rngs(0))
for layer in (model.hidden, model.head):  # The trainer replicates the rest.
    layer.kernel.set_value(jax.device_put(layer.kernel[...], NamedSharding(mesh, P("data"))))

images, labels = load_digits(return_X_y=True)
samples = list(zip(images.astype(np.float32) / 16, labels, strict=True))
trainer = Trainer(
    model,
    TrainingConfig(
        max_steps=300, learning_rate=1e-2, output_dir="runs/sharded", save_steps=100, save_async=True
    ),
    DatasetConfig(
        Data.from_(samples[:1501]).shuffle().batch(64, drop_last=True),
        Data.from_(samples[1501:]).batch(74),
        batch_sharding=NamedSharding(mesh, P("data")),
    ),
    loss_fn=lambda model, x, y: optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean(),
    compute_metrics=lambda model, x, y: {"accuracy": (model(x).argmax(1) == y).mean()},
)
trainer.train("latest" if trainer.saved_checkpoints else None)
shards = [shard.data.shape for shard in model.hidden.kernel[...].addressable_shards]
print(f"accuracy {trainer.evaluate()['eval_accuracy']:.3f}, with a kernel in the shards {shards}")
