"""What this package offers the core. Importing this imports no framework."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from unified_trainer.plugins.backends import Backend

LOSS_EXTRAS = ("rng", "rngs", "train")
"""A key for this batch, Flax's streams from it, and whether the batch is trained on."""


def _preference() -> int:
    """Someone who has installed JAX's support for a TPU or GPU means to use it."""
    return 40 if any(find_spec(plugin) for plugin in ("libtpu", "jax_plugins")) else 20


BACKEND = Backend(
    "jax",
    "unified_trainer_jax.backend",
    requires=("jax", "flax", "optax"),
    preference=_preference,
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
