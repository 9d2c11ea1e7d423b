"""What this package offers the core. Importing this imports no framework."""

import sys
from typing import TYPE_CHECKING

from unified_trainer.plugins.backends import Backend

BACKEND = Backend(
    "mlx",
    "unified_trainer_mlx.backend",
    requires=("mlx",),
    preference=lambda: 50 if sys.platform == "darwin" else 10,
)

if TYPE_CHECKING:  # mypy holds each module to the protocol through which the core calls it.
    from unified_trainer.plugins.backends import BackendModule
    from unified_trainer_mlx import backend

    _backend: BackendModule = backend
