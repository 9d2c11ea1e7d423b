"""What this package offers the core. Importing this imports no framework."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.errors import install_command
from unified_trainer.utils.hardware import Accelerator
from unified_trainer.utils.installation import pip_command

LOSS_EXTRAS = ("rng", "rngs", "train")
"""A key for this batch, Flax's streams from it, and whether the batch is trained on."""


def _preference() -> int:
    """Someone who has installed JAX's support for a TPU or GPU means to use it."""
    return 40 if any(find_spec(plugin) for plugin in ("libtpu", "jax_plugins")) else 20


def _extra_for(accelerator: Accelerator) -> str | None:
    if accelerator.kind == "TPU":
        return "jax-tpu"
    if accelerator.cuda < 12 or os.name == "nt":
        return None
    return "jax-cuda12" if accelerator.cuda == 12 else "jax-cuda"


def _obstacle(accelerator: Accelerator) -> str | None:
    if accelerator.kind == "Apple GPU":
        return "JAX has no support for it. Choose mlx or torch"
    if (extra := _extra_for(accelerator)) is None:
        return "JAX has CUDA only on Linux. Choose torch, or work in WSL"
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if platforms.partition(",")[0] == "cpu":
        return f"JAX_PLATFORMS is {platforms!r}, which hides it. Unset that"
    if accelerator.kind == "TPU":
        has_library = find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")
        return None if has_library else f"libtpu is not installed. Run {install_command(extra)}"
    builds = [cuda for cuda in (12, 13) if find_spec(f"jax_cuda{cuda}_plugin")]
    if not builds:
        return f"JAX's support for CUDA is not installed. Run {install_command(extra)}"
    if builds[0] > accelerator.cuda:
        removal = pip_command("uninstall", f"jax-cuda{builds[0]}-plugin", f"jax-cuda{builds[0]}-pjrt")
        problem = f"JAX is installed for CUDA {builds[0]}, but the driver runs only CUDA {accelerator.cuda}"
        return f"{problem}. Update the driver, or run `{removal}` and then {install_command(extra)}"
    return None


BACKEND = Backend(
    "jax",
    "unified_trainer_jax.backend",
    requires=("jax", "flax", "optax"),
    preference=_preference,
    obstacle=_obstacle,
    extra_for=_extra_for,
    formats=("safetensors", "orbax"),
    loss_extras=LOSS_EXTRAS,
    process_per_device=False,
    sharded_optimizers=("adamw", "sgd", "muon"),
)

if TYPE_CHECKING:  # mypy holds each module to the protocol through which the core calls it.
    from unified_trainer.checkpoint.folder import OrbaxPlugin
    from unified_trainer.plugins.backends import BackendModule
    from unified_trainer_jax import backend, orbax_files

    _backend: BackendModule = backend
    _orbax: OrbaxPlugin = orbax_files
