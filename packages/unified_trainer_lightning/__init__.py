"""Lightning for unified-trainer: the backend, and cross-validated experiments on tables.

The names in `__all__` are the public interface. Every submodule is private to the project.
"""

from typing import TYPE_CHECKING

from unified_trainer.plugins.optional import lazy_names

if TYPE_CHECKING:
    from unified_trainer_lightning.experiments.enums import (
        Accelerators,
        ConfigName,
        MatmulPrecisionLevel,
        NormalizationModes,
        Precision,
        RunModes,
        Scaler,
        SetNames,
        TaskTypes,
    )
    from unified_trainer_lightning.experiments.neural.loading import Fold
    from unified_trainer_lightning.experiments.registry import (
        register_config,
        register_data,
        register_datamodule,
        register_model,
        register_model_config,
        register_trainer,
    )
    from unified_trainer_lightning.experiments.run import run_experiment
    from unified_trainer_lightning.experiments.scoring import predict
    from unified_trainer_lightning.experiments.sections import (
        BaseTrainer,
        DataConfig,
        ModelDL,
        ModelML,
        SamplingTrainerDL,
        TrainerDL,
        TrainerML,
    )
    from unified_trainer_lightning.experiments.summary import ExperimentResult

__all__ = [
    "Accelerators",
    "BaseTrainer",
    "ConfigName",
    "DataConfig",
    "ExperimentResult",
    "Fold",
    "MatmulPrecisionLevel",
    "ModelDL",
    "ModelML",
    "NormalizationModes",
    "Precision",
    "RunModes",
    "SamplingTrainerDL",
    "Scaler",
    "SetNames",
    "TaskTypes",
    "TrainerDL",
    "TrainerML",
    "predict",
    "register_config",
    "register_data",
    "register_datamodule",
    "register_model",
    "register_model_config",
    "register_trainer",
    "run_experiment",
]
_NAMES = ("enums", "sections", "registry", "run", "scoring", "neural.loading")
_MODULES = [f"experiments.{name}" for name in _NAMES]
__getattr__ = lazy_names(__name__, "lightning", __all__, _MODULES, first="experiments.registry")
