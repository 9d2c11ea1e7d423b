"""The configs of an experiment's models. docs/experiments.md describes the fields."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from unified_trainer.schema.section import FREE
from unified_trainer.schema.types import Count, NonNegativeInt, Positive
from unified_trainer.utils.errors import InputError
from unified_trainer_lightning.experiments.base_config import MISSING, BaseConfig, Text, validated_as
from unified_trainer_lightning.experiments.enums import NormalizationModes, Scaler

MAX_TRIALS = 250
_Clock = Annotated[str, Field(pattern=r"^\d+(:\d+){2,3}$")]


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


STOPPING = {"max_epochs": 100, "early_stopping_patience": 10}
"""The defaults of a neural model that comes without a config class of its own."""

CLASSICAL: dict[str, tuple[str | None, str | None, dict[str, Any]]] = {
    "logistic": ("sklearn.linear_model.LogisticRegression", None, {"max_iter": 1000}),
    "linear": (None, "sklearn.linear_model.LinearRegression", {}),
    "svm": ("sklearn.svm.SVC", "sklearn.svm.SVR", {}),
    "random_forest": (
        "sklearn.ensemble.RandomForestClassifier",
        "sklearn.ensemble.RandomForestRegressor",
        {},
    ),
    "xgboost": ("xgboost.XGBClassifier", "xgboost.XGBRegressor", {}),
    "dummy": ("sklearn.dummy.DummyClassifier", "sklearn.dummy.DummyRegressor", {}),
}
"""The classifier, the regressor, and where our defaults differ from theirs."""
