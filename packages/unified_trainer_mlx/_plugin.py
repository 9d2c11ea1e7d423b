"""What this package offers the core. Importing this imports no framework."""

import sys
from importlib.metadata import distributions
from typing import TYPE_CHECKING

from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.hardware import Accelerator
from unified_trainer.utils.installation import pip_command


def _obstacle(accelerator: Accelerator) -> str | None:
    if accelerator.kind == "TPU":
        return "only JAX can. Choose jax"
    if accelerator.kind == "Apple GPU":
        return None
    builds = [cuda for cuda in (12, 13) if any(distributions(name=f"mlx-cuda-{cuda}"))]
    if builds and builds[0] <= accelerator.cuda:
        return None
    # All its builds have the same files, so the one that is installed has to go first.
    removal = pip_command("uninstall", f"mlx-cuda-{builds[0]}" if builds else "mlx-cpu")
    addition = pip_command("install", f"mlx[cuda{min(accelerator.cuda, 13)}]")
    build = f"for CUDA {builds[0]}, which the driver does not run" if builds else "without CUDA"
    return f"MLX is installed {build}. Run `{removal}` and then `{addition}`"


BACKEND = Backend(
    "mlx",
    "unified_trainer_mlx.backend",
    requires=("mlx",),
    preference=lambda: 50 if sys.platform == "darwin" else 10,
    obstacle=_obstacle,
)

if TYPE_CHECKING:  # mypy holds each module to the protocol through which the core calls it.
    from unified_trainer.plugins.backends import BackendModule
    from unified_trainer_mlx import backend

    _backend: BackendModule = backend
