"""A module of your own in an experiment, composed by Hydra.

python examples/hydra_app.py -m +data=Penguins +model=SmallNet +trainer=TrainerDL data.fold_index=0,1
"""

from collections.abc import Callable
from dataclasses import dataclass

import hydra
import torch
from lightning.pytorch import LightningModule
from omegaconf import DictConfig
from torch import Tensor, nn

from unified_trainer_lightning import (
    DataConfig,
    ModelDL,
    register_data,
    register_model,
    register_model_config,
    run_experiment,
)


@register_model
class Net(LightningModule):
    def __init__(
        self, n_features: int, n_outputs: int, loss: Callable[..., Tensor], learning_rate: float, width: int
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(n_features, width), nn.GELU(), nn.Linear(width, n_outputs))
        self.loss, self.learning_rate = loss, learning_rate

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return self.loss(self(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


@register_model_config
@dataclass
class SmallNet(ModelDL):
    type: str = "Net"
    max_epochs: int | None = 20
    width: int = 32


@register_data
@dataclass
class Penguins(DataConfig):
    path: str = "penguins.csv"
    target: str = "species"


@hydra.main(config_path=None, config_name="unified_trainer", version_base="1.3")
def main(config: DictConfig) -> None:
    print(run_experiment(config))


if __name__ == "__main__":
    main()
