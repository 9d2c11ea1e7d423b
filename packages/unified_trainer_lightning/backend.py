"""What the core calls."""

import lightning

from unified_trainer.engine.port import Port
from unified_trainer.engine.protocol import Driven
from unified_trainer.engine.recipe import Recipe
from unified_trainer.models import ModelConfig
from unified_trainer_lightning.fit import fit
from unified_trainer_torch import backend as torch_backend
from unified_trainer_torch.custom import TorchCustomEngine
from unified_trainer_torch.language import TorchLanguageEngine


class LightningLanguageEngine(TorchLanguageEngine):
    """torch's models and state, trained by a `lightning.Trainer`."""

    def drive(self, loop: Driven) -> None:
        fit(self, loop)


class LightningCustomEngine(TorchCustomEngine):
    def drive(self, loop: Driven) -> None:
        fit(self, loop)


def build_custom(port: Port) -> LightningCustomEngine:
    return LightningCustomEngine(port)


def build_engine(model: ModelConfig, recipe: Recipe) -> LightningLanguageEngine:
    return LightningLanguageEngine(model, recipe)


def describe() -> dict[str, str]:
    return {"lightning": lightning.__version__, **torch_backend.describe()}


def describe_kernels() -> dict[str, str]:
    return torch_backend.describe_kernels()
