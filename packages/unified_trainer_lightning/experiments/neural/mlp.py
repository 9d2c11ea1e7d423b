"""The built-in neural model. It is written as a user's own would be."""

from collections.abc import Callable

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn


class Mlp(LightningModule):
    """A multilayer perceptron. Its layers see a standardised target, so one learning rate suits any unit."""

    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self,
        n_features: int,
        n_outputs: int,
        loss: Callable[[Tensor, Tensor], Tensor],
        learning_rate: float,
        target_mean: float,
        target_std: float,
        width: int = 128,
        layers: int = 2,
        dropout: float = 0.0,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        if not (isinstance(width, int) and isinstance(layers, int) and width > 0 and layers >= 0):
            raise ValueError("`width` and `layers` should be whole numbers, from 1 and from 0")
        if not (isinstance(weight_decay, int | float) and weight_decay >= 0):
            raise ValueError("`weight_decay` should be a number from 0")
        self.net = nn.Sequential()
        for inputs in [n_features, *[width] * layers][:-1]:
            self.net.extend([nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(dropout)])
        self.net.append(nn.Linear(width if layers else n_features, n_outputs))
        self.register_buffer("target_mean", torch.tensor(target_mean))
        self.register_buffer("target_std", torch.tensor(target_std))
        self.loss, self.learning_rate, self.weight_decay = loss, learning_rate, weight_decay
        self.is_regression = n_outputs == 1

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).float() * self.target_std + self.target_mean if self.is_regression else self.net(x)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = self.loss(self(batch[0]), batch[1])
        if not self.is_regression:
            return loss
        scaled = loss / self.target_std**2
        return scaled + (loss - scaled).detach()  # It is logged in the target's unit.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [weight for weight in self.parameters() if weight.ndim == rank], "weight_decay": decay}
            for rank, decay in ((2, self.weight_decay), (1, 0.0))
        ]
        # Lightning cannot clip for a fused optimizer under a loss scale.
        fused = self.trainer.precision == "32-true" and self.device.type != "xla"
        return torch.optim.AdamW(groups, self.learning_rate, fused=fused)
