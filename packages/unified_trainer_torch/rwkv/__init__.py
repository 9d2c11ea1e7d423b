"""RWKV-7 on torch: the model, its operator, and a short way to train a byte model.

The names in `__all__` are the public interface. Every submodule is private to the project.
"""

from typing import TYPE_CHECKING

from unified_trainer.plugins.optional import lazy_names

if TYPE_CHECKING:
    from unified_trainer_torch.kernels.wkv7_operator import wkv7
    from unified_trainer_torch.rwkv.model import RWKV7
    from unified_trainer_torch.rwkv.train_config import TrainConfig, TrainModelConfig
    from unified_trainer_torch.rwkv.training import TrainReport, train

__all__ = ["RWKV7", "TrainConfig", "TrainModelConfig", "TrainReport", "train", "wkv7"]
_OPERATOR = ".kernels.wkv7_operator"  # In the package above
__getattr__ = lazy_names(
    __name__, "torch", __all__, (_OPERATOR, "model", "train_config", "training"), first=_OPERATOR
)
