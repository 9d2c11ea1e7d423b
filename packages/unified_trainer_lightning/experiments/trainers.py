"""The trainer configs. docs/experiments.md has their table."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from unified_trainer.schema.types import Count, NonNegativeInt, Positive
from unified_trainer_lightning.experiments.checked import Checked, MetricName, Text, setting
from unified_trainer_lightning.experiments.enums import (
    Accelerators,
    MatmulPrecisionLevel,
    Precision,
    RunModes,
)

Seed = Annotated[NonNegativeInt, Field(lt=2**32)]
_Devices = Count | Literal[-1, "auto"] | Annotated[list[NonNegativeInt], Field(min_length=1)]

WANDB_FIELDS = ("wandb_job_type", "wandb_project", "wandb_entity", "wandb_notes", "wandb_mode")


@dataclass
class BaseTrainer(Checked):
    """What classical and neural models share. An enum's field takes text too, so that Hydra passes values."""

    section: ClassVar[str] = "trainer."

    num_workers: int = setting(4, NonNegativeInt, free=True)
    profiler: str | None = setting(None, Literal["simple", "advanced", "pytorch"] | None, free=True)
    precision: Precision | str = setting(Precision.THIRTY_TWO_TRUE, Precision)
    float32_matmul_precision: MatmulPrecisionLevel | str = setting(
        MatmulPrecisionLevel.HIGH, MatmulPrecisionLevel
    )
    seed: int = setting(42, Seed)
    devices: Any = setting(1, _Devices, free=True)
    run_mode: RunModes | str = setting(RunModes.TRAIN, RunModes, free=True)
    wandb_job_type: str | None = setting(None, Text | None, free=True)
    wandb_project: str = setting("unified-trainer", Text, free=True)
    wandb_entity: str | None = setting(None, Text | None, free=True)
    wandb_notes: str = setting("", Text | Literal[""], free=True)
    wandb_mode: str | None = setting(None, Literal["offline", "online"] | None, free=True)
    sample_m_per_class: bool = setting(False, bool)
    m_per_class: int = setting(1, Count)
    samples_per_epoch: int | None = setting(None, Count | None)
    overwrite_data: bool = setting(False, bool, free=True)

    def check(self) -> None:
        super().check()
        if self.sample_m_per_class and self.samples_per_epoch is None:
            raise self.refuse("sample_m_per_class", "needs `trainer.samples_per_epoch`. Set that too.")
        if not self.sample_m_per_class:
            self.refuse_unused(["m_per_class", "samples_per_epoch"], "`trainer.sample_m_per_class`")


@dataclass
class TrainerML(BaseTrainer):
    """For scikit-learn's estimators."""


@dataclass
class TrainerDL(BaseTrainer):
    """For Lightning's modules. It serves the classical models of the same experiment too."""

    learning_rate: float = setting(3e-4, Positive)
    gradient_clip_val: float | None = setting(1.0, Positive | None)
    accelerator: Accelerators | str = setting(Accelerators.AUTO, Accelerators, free=True)
    log_gradients: bool = setting(False, bool, free=True)
    optimize_for_loss: bool = setting(True, bool)
    monitor: str | None = setting(None, MetricName | None)
    use_torch_compile: bool = setting(False, bool, free=True)


@dataclass
class SamplingTrainerDL(TrainerDL):
    sample_m_per_class: bool = True
    samples_per_epoch: int | None = 7133


NEURAL_ONLY = (
    *("profiler", "precision", "float32_matmul_precision", "devices", "learning_rate", "gradient_clip_val"),
    *("accelerator", "log_gradients", "use_torch_compile"),
)
