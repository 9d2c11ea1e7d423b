import optax
from flax import nnx
from jax import Array


class Net(nnx.Module):
    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        # Flax pads by default, and has another epsilon.
        self.conv = nnx.Conv(1, channels, (3, 3), padding="VALID", rngs=rngs)
        self.norm = nnx.LayerNorm(36 * channels, epsilon=1e-5, rngs=rngs)
        self.classifier = nnx.Linear(36 * channels, 10, rngs=rngs)

    def __call__(self, image: Array) -> Array:
        features = self.conv(image[..., None]).reshape(len(image), -1)
        return self.classifier(nnx.relu(self.norm(features)))


def loss(model: Net, x: Array, y: Array) -> tuple[Array, dict[str, Array]]:
    logits = model(x)
    mean = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return mean, {"accuracy": (logits.argmax(1) == y).mean()}
