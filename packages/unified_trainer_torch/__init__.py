"""PyTorch for unified-trainer: the backend, and `fit` for a module of your own.

The names in `__all__`, and those in that of `rwkv`, are the public interface.
"""

from typing import TYPE_CHECKING

from unified_trainer.plugins.optional import lazy_names

if TYPE_CHECKING:
    from unified_trainer_torch.tensors import load_into
    from unified_trainer_torch.trainer.trainer import Experiment, Trainer, train_step

__all__ = ["Experiment", "Trainer", "load_into", "train_step"]
__getattr__ = lazy_names(__name__, "torch", __all__, ("tensors", "trainer.trainer"))
