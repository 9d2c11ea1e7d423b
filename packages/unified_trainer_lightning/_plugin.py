"""What this package offers the core. Importing this imports no framework."""

from typing import TYPE_CHECKING

from unified_trainer.plugins.backends import Backend
from unified_trainer_torch._plugin import obstacle

BACKEND = Backend(
    "lightning",
    "unified_trainer_lightning.backend",
    requires=("torch", "lightning"),
    preference=lambda: 0,
    obstacle=obstacle,
    code_fallback="torch",
    runs_transformers=True,
    sharded_optimizers=("adamw", "sgd"),
)

if TYPE_CHECKING:  # mypy holds each module to the protocol through which the core calls it.
    from unified_trainer.cli.experiment import ExperimentPlugin, PredictPlugin
    from unified_trainer.plugins.backends import TransformersBackendModule
    from unified_trainer_lightning import backend
    from unified_trainer_lightning.experiments import run, scoring

    _backend: TransformersBackendModule = backend
    _experiments: ExperimentPlugin = run
    _predictions: PredictPlugin = scoring
