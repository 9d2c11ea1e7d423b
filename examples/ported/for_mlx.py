import mlx.core as mx
import mlx.nn as nn


class Net(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, channels, 3)
        self.norm = nn.LayerNorm(36 * channels)
        self.head = nn.Linear(36 * channels, 10)

    def __call__(self, image: mx.array) -> mx.array:
        features = self.conv(image[..., None]).flatten(1)
        return self.head(nn.relu(self.norm(features)))


def loss(model: Net, x: mx.array, y: mx.array) -> tuple[mx.array, dict[str, mx.array]]:
    logits = model(x)
    return nn.losses.cross_entropy(logits, y).mean(), {"accuracy": (logits.argmax(1) == y).mean()}
