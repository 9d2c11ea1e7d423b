"""RWKV-7 on torch: the model, its operator, and a short way to train a byte model.

The names in `__all__` are the public interface. Every submodule is private to the project.
"""

from unified_trainer_torch.rwkv.model import RWKV7
from unified_trainer_torch.rwkv.operator import wkv7
from unified_trainer_torch.rwkv.train_config import TrainConfig, TrainModelConfig
from unified_trainer_torch.rwkv.training import TrainReport, train

__all__ = ["RWKV7", "TrainConfig", "TrainModelConfig", "TrainReport", "train", "wkv7"]
