from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, channels, 3)
        self.norm = nn.LayerNorm(36 * channels)
        self.head = nn.Linear(36 * channels, 10)

    def forward(self, image: Tensor) -> Tensor:
        features = self.conv(image[:, None]).permute(0, 2, 3, 1).flatten(1)
        return self.head(self.norm(features).relu())


def loss(model: Net, x: Tensor, y: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    logits = model(x)
    return nn.functional.cross_entropy(logits, y), {"accuracy": (logits.argmax(1) == y).float().mean()}
