"""The configs of an experiment's trainers. docs/experiments.md describes the fields."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from unified_trainer.schema.section import FREE
from unified_trainer.schema.types import Count, NonNegativeInt, Positive
from unified_trainer_lightning.experiments.base_config import (
    BaseConfig,
    MetricName,
    Seed32,
    Text,
    validated_as,
)
from unified_trainer_lightning.experiments.enums import (
    Accelerators,
    MatmulPrecisionLevel,
    Precision,
    RunModes,
)

_Devices = Count | Literal[-1, "auto"] | Annotated[list[NonNegativeInt], Field(min_length=1)]
_Profiler = Literal["simple", "advanced", "pytorch"]

WANDB_FIELDS = ("wandb_job_type", "wandb_project", "wandb_entity", "wandb_notes", "wandb_mode")


@dataclass
class BaseTrainer(BaseConfig):
    """The settings that classical and neural models share. An enum's field takes text too, for Hydra."""

    section: ClassVar[str] = "trainer."

    num_workers: Annotated[NonNegativeInt, FREE] = 4
    profiler: Annotated[str | None, validated_as(_Profiler | None), FREE] = None
    precision: Annotated[Precision | str, validated_as(Precision)] = Precision.THIRTY_TWO_TRUE
    float32_matmul_precision: Annotated[MatmulPrecisionLevel | str, validated_as(MatmulPrecisionLevel)] = (
        MatmulPrecisionLevel.HIGH
    )
    seed: Seed32 = 42
    devices: Annotated[Any, validated_as(_Devices), FREE] = 1
    run_mode: Annotated[RunModes | str, validated_as(RunModes), FREE] = RunModes.TRAIN
    wandb_job_type: Annotated[Text | None, FREE] = None
    wandb_project: Annotated[Text, FREE] = "unified-trainer"
    wandb_entity: Annotated[Text | None, FREE] = None
    wandb_notes: Annotated[str, validated_as(Text | Literal[""]), FREE] = ""
    wandb_mode: Annotated[str | None, validated_as(Literal["offline", "online"] | None), FREE] = None
    sample_m_per_class: bool = False
    m_per_class: Count = 1
    samples_per_epoch: Count | None = None
    overwrite_data: Annotated[bool, FREE] = False

    def check(self) -> None:
        super().check()
        if self.sample_m_per_class and self.samples_per_epoch is None:
            raise self.refuse("sample_m_per_class", "needs `trainer.samples_per_epoch`. Set that too.")
        if not self.sample_m_per_class:
            self.refuse_unused(["m_per_class", "samples_per_epoch"], "`trainer.sample_m_per_class`")


@dataclass
class TrainerML(BaseTrainer):
    """The trainer of scikit-learn's estimators."""


@dataclass
class TrainerDL(BaseTrainer):
    """The trainer of Lightning's modules. It serves the classical models of the same experiment too."""

    learning_rate: Positive = 3e-4
    gradient_clip_val: Positive | None = 1.0
    accelerator: Annotated[Accelerators | str, validated_as(Accelerators), FREE] = Accelerators.AUTO
    log_gradients: Annotated[bool, FREE] = False
    optimize_for_loss: bool = True
    monitor: MetricName | None = None
    use_torch_compile: Annotated[bool, FREE] = False


@dataclass
class SamplingTrainerDL(TrainerDL):
    """A `TrainerDL` that samples all classes equally often."""

    sample_m_per_class: bool = True
    samples_per_epoch: Count | None = 7133


NEURAL_ONLY = (
    *("profiler", "precision", "float32_matmul_precision", "devices", "learning_rate", "gradient_clip_val"),
    *("accelerator", "log_gradients", "use_torch_compile"),
)
