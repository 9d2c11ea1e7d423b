import sys

from unified_trainer.backends import Backend

BACKEND = Backend(
    "mlx",
    "unified_trainer_mlx.backend",
    requires=("mlx",),
    preference=lambda: 50 if sys.platform == "darwin" else 10,
)
