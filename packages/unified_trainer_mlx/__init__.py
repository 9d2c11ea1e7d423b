"""MLX for unified-trainer: the backend, and `fit` for a module of your own.

The names in `__all__` are the public interface. On Linux, import one of them before MLX, so that MLX gets a
fast BLAS.
"""

from typing import TYPE_CHECKING

from unified_trainer.plugins.optional import lazy_names

if TYPE_CHECKING:
    from unified_trainer_mlx.tensors import load_into
    from unified_trainer_mlx.trainer.combinators import Branch, Concat, Residual, Sum, stack
    from unified_trainer_mlx.trainer.paths import freeze_paths, optimizer_groups, summary, unfreeze_paths
    from unified_trainer_mlx.trainer.trainer import Experiment, Trainer, train_step

__all__ = [
    "Branch",
    "Concat",
    "Experiment",
    "Residual",
    "Sum",
    "Trainer",
    "freeze_paths",
    "load_into",
    "optimizer_groups",
    "stack",
    "summary",
    "train_step",
    "unfreeze_paths",
]
__getattr__ = lazy_names(
    __name__, "mlx", __all__, ("trainer.trainer", "tensors", "trainer.combinators", "trainer.paths")
)
