"""The sections of an experiment's config: its data, its models and its trainer.

docs/experiments.md and docs/tables.md describe the fields.
"""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool

from unified_trainer.schema.section import FREE
from unified_trainer.schema.types import Count, NonNegativeInt, Positive
from unified_trainer.utils.encoding import is_encoding
from unified_trainer.utils.errors import InputError
from unified_trainer_lightning.experiments.base_config import (
    MISSING,
    BaseConfig,
    MetricName,
    OneOrMany,
    Seed32,
    Text,
    validated_as,
)
from unified_trainer_lightning.experiments.enums import (
    Accelerators,
    MatmulPrecisionLevel,
    NormalizationModes,
    Precision,
    RunModes,
    Scaler,
    TaskTypes,
)

Kind = Literal["number", "category", "date", "text"]
_Texts = Annotated[Any, validated_as(OneOrMany[Text])]
_FOLD_FIELDS = ("fold_column", "split_column", "time_column")
MAX_TRIALS = 250
_Clock = Annotated[str, Field(pattern=r"^\d+(:\d+){2,3}$")]

STOPPING = {"max_epochs": 100, "early_stopping_patience": 10}
"""The defaults of a neural model that comes without a config class of its own."""

CLASSICAL = {
    "logistic": ("sklearn.linear_model.LogisticRegression", None),
    "linear": (None, "sklearn.linear_model.LinearRegression"),
    "svm": ("sklearn.svm.SVC", "sklearn.svm.SVR"),
    "random_forest": ("sklearn.ensemble.RandomForestClassifier", "sklearn.ensemble.RandomForestRegressor"),
    "xgboost": ("xgboost.XGBClassifier", "xgboost.XGBRegressor"),
    "dummy": ("sklearn.dummy.DummyClassifier", "sklearn.dummy.DummyRegressor"),
}
"""The classifier and the regressor of each built-in model."""

_Devices = Count | Literal[-1, "auto"] | Annotated[list[NonNegativeInt], Field(min_length=1)]
_Profiler = Literal["simple", "advanced", "pytorch"]

WANDB_FIELDS = ("wandb_job_type", "wandb_project", "wandb_entity", "wandb_notes", "wandb_mode")
NEURAL_ONLY = (
    *("profiler", "precision", "float32_matmul_precision", "devices", "learning_rate", "gradient_clip_val"),
    *("accelerator", "log_gradients", "use_torch_compile"),
)


@dataclass
class DataConfig(BaseConfig):
    """An experiment's table, the roles of its columns, and its folds."""

    section: ClassVar[str] = "data."

    path: Annotated[Text | None, FREE] = None
    target: Text = MISSING
    features: Annotated[Any, validated_as(OneOrMany[Text] | None)] = None
    drop: _Texts = field(default_factory=list)
    id: Text | None = None
    groups: Annotated[_Texts, Field(max_length=2)] = field(default_factory=list)
    within: Text | None = None
    stratify: Annotated[Any, validated_as(StrictBool | Text | None)] = None
    n_folds: Annotated[NonNegativeInt, Field(ge=3, le=100)] = 4
    fold_index: Annotated[NonNegativeInt | None, FREE] = 0
    fold_column: Text | None = None
    split_column: Text | None = None
    split_seed: Seed32 | None = None
    task: Annotated[TaskTypes | str | None, validated_as(TaskTypes | None)] = None
    positive: Annotated[Any, validated_as(Text | None)] = None
    types: Annotated[dict[str, str], validated_as(dict[Text, Kind])] = field(default_factory=dict)
    decimal: Annotated[str | None, validated_as(Literal[".", ","] | None), FREE] = None
    day_first: Annotated[bool | None, FREE] = None
    encoding: Annotated[Text | None, FREE] = None
    sheet: Annotated[Text | None, FREE] = None
    datamodule: Text | None = None
    time_column: Text | None = None
    missing: Annotated[_Texts, FREE] = field(default_factory=list)
    not_missing: Annotated[_Texts, FREE] = field(default_factory=list)

    def check(self) -> None:
        super().check()
        given = [name for name in _FOLD_FIELDS if getattr(self, name)]
        if len(given) > 1:
            raise self.refuse(given[0], f"and `data.{given[1]}` are both set. Keep one of them.")
        if self.features is not None and self.drop:
            raise self.refuse("features", "and `data.drop` are both set. Keep one of them.")
        if len(set(self.groups)) < len(self.groups):
            raise self.refuse("groups", f"has `{self.groups[0]}` twice. Name it once.")
        if words := set(self.missing) & set(self.not_missing):
            problem = f"and `data.not_missing` both have `{min(words)}`. Keep it in one of them."
            raise self.refuse("missing", problem)
        if self.encoding and not is_encoding(self.encoding):
            raise self.refuse("encoding", f"is {self.encoding!r}. Name an encoding, such as cp1252.")

    def fold_columns(self) -> list[str]:
        """Return the column from which the folds follow, if there is one."""
        return [getattr(self, name) for name in _FOLD_FIELDS if getattr(self, name)]

    def roles(self) -> dict[str, str]:
        """Return the columns that are named here, each with the first field that names it."""
        roles: dict[str, str] = {}
        lists = ("features", "groups", "drop", "types")
        for role in ("target", "id", "within", "stratify", *_FOLD_FIELDS, *lists):
            value = getattr(self, role)
            names = value if isinstance(value, list | dict) else [value]
            for name in names:
                if isinstance(name, str):
                    roles.setdefault(name, f"`data.{role}`")
        return roles


@dataclass
class BaseModelConfig(BaseConfig):
    """The settings that classical and neural models share."""

    section: ClassVar[str] = "model."

    type: Text = MISSING
    name: Annotated[Text | None, FREE] = None
    params: dict[str, Any] = field(default_factory=dict)
    use_class_weighted_loss: bool = True
    normalization_type: Annotated[Scaler | str, validated_as(Scaler)] = Scaler.ROBUST_SCALER
    normalization_mode: Annotated[NormalizationModes | str, validated_as(NormalizationModes)] = (
        NormalizationModes.ALL
    )
    pca_explained_variance_ratio_threshold: Annotated[Positive, Field(le=1)] = 1.0
    trainer: Annotated[dict[str, Any], FREE] = field(default_factory=dict)
    search: Annotated[dict[str, Any], FREE] = field(default_factory=dict)
    search_method: Annotated[str, validated_as(Literal["grid", "random"]), FREE] = "grid"
    trials: Annotated[Count, Field(le=MAX_TRIALS), FREE] = 20

    def check(self) -> None:
        super().check()
        if not re.fullmatch(r"\w[\w +-]{0,79}(?<! )", self.label):
            fix = "Use letters, digits, _ or -."
            raise self.refuse("name", f"is {self.label!r}, but it names a folder. {fix}")
        if not self.search:
            self.refuse_unused(["search_method"], "`search`")
        if self.search_method != "random":
            self.refuse_unused(["trials"], "`search_method: random`")
        if self.normalization_mode == NormalizationModes.NONE:
            self.refuse_unused(["normalization_type"], "a `normalization_mode`")

    def input_error(self, problem: object) -> InputError:
        return InputError(f"In the model `{self.label}`, {problem}")

    @property
    def label(self) -> str:
        """The model's name in results and folders."""
        return self.name or re.split("[.:]", self.type)[-1]


@dataclass
class ModelML(BaseModelConfig):
    """A classical model: a built-in one, an estimator's class path, or `pipeline`."""

    type: Text = "pipeline"
    pipeline: Annotated[Any, validated_as(list[tuple[Text, Text]])] = field(default_factory=list)

    def check(self) -> None:
        super().check()
        if self.type != "pipeline":
            self.refuse_unused(["pipeline"], "`type: pipeline`")
        elif not self.pipeline:
            raise self.refuse("type", "is missing. Name a model, or give the steps of `pipeline`.")


@dataclass
class ModelDL(BaseModelConfig):
    """A neural model: `mlp`, or a module that `register_model` has named."""

    batch_size: Count | None = None
    accumulate_grad_batches: Count = 1
    max_epochs: Count | None = None
    early_stopping_patience: NonNegativeInt | None = None
    max_time: Annotated[Any, validated_as(_Clock | Positive | None)] = None

    @property
    def max_seconds(self) -> float | None:
        """The seconds in `max_time`, which is a number, HH:MM:SS or DD:HH:MM:SS."""
        if not isinstance(self.max_time, str):
            return self.max_time
        pairs = zip(reversed(self.max_time.split(":")), (1, 60, 3600, 86400), strict=False)
        return sum(int(count) * seconds for count, seconds in pairs)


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

    def check_sampling(self, classes: int) -> None:
        if not classes:
            raise self.refuse("sample_m_per_class", "needs classes, but the task is a regression. Remove it.")
        least = self.m_per_class * classes
        if (self.samples_per_epoch or 0) < least:
            fix = f"Give {least} or more."
            raise self.refuse("samples_per_epoch", f"is below one round of all classes. {fix}")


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
