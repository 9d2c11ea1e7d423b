"""JAX for unified-trainer: the backend, and a `Trainer` for a model of your own.

The names in `__all__` are the public interface. Every submodule is private to the project.
"""

from typing import TYPE_CHECKING

from unified_trainer.plugins.optional import lazy_names

if TYPE_CHECKING:
    from unified_trainer_jax.custom import load_into
    from unified_trainer_jax.trainer.callbacks import TensorBoardCallback, TrainerCallback, WandbCallback
    from unified_trainer_jax.trainer.config import DatasetConfig, TrainingConfig
    from unified_trainer_jax.trainer.trainer import Trainer

__all__ = [
    "DatasetConfig",
    "TensorBoardCallback",
    "Trainer",
    "TrainerCallback",
    "TrainingConfig",
    "WandbCallback",
    "load_into",
]
__getattr__ = lazy_names(
    __name__, "jax", __all__, ("custom", "trainer.config", "trainer.callbacks", "trainer.trainer")
)
