"""A model of an experiment, with its settings."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from unified_trainer.schema.types import Count, NonNegativeInt, Positive
from unified_trainer_lightning.experiments.checked import MISSING, Checked, Text, setting
from unified_trainer_lightning.experiments.enums import NormalizationModes, Scaler

MAX_TRIALS = 250


@dataclass
class ModelConfig(Checked):
    section: ClassVar[str] = "model."

    type: str = setting(MISSING, Text)
    name: str | None = setting(None, Text | None, free=True)
    params: dict[str, Any] = setting({}, dict[str, Any])
    use_class_weighted_loss: bool = setting(True, bool)
    normalization_type: Scaler | str = setting(Scaler.ROBUST_SCALER, Scaler)
    normalization_mode: NormalizationModes | str = setting(NormalizationModes.ALL, NormalizationModes)
    pca_explained_variance_ratio_threshold: float = setting(1.0, Annotated[Positive, Field(le=1)])
    trainer: dict[str, Any] = setting({}, dict[str, Any], free=True)
    search: dict[str, Any] = setting({}, dict[str, Any], free=True)
    search_method: str = setting("grid", Literal["grid", "random"], free=True)
    trials: int = setting(20, Annotated[Count, Field(le=MAX_TRIALS)], free=True)

    def check(self) -> None:
        super().check()
        if not re.fullmatch(r"\w[\w +-]{0,79}(?<! )", self.label):
            raise self.refuse(
                "name", f"is {self.label!r}, but it names a folder. Use letters, digits, _ or -."
            )
        if not self.search:
            self.refuse_unused(["search_method"], "`search`")
        if self.search_method != "random":
            self.refuse_unused(["trials"], "`search_method: random`")
        if self.normalization_mode == NormalizationModes.NONE:
            self.refuse_unused(["normalization_type"], "a `normalization_mode`")

    @property
    def label(self) -> str:
        """In results and folders."""
        return self.name or re.split("[.:]", self.type)[-1]


@dataclass
class ModelML(ModelConfig):
    """A classical model: a built-in one, an estimator's class path, or `pipeline`."""

    type: str = "pipeline"
    pipeline: Any = setting([], list[tuple[Text, Text]])

    def check(self) -> None:
        super().check()
        if self.type != "pipeline":
            self.refuse_unused(["pipeline"], "`type: pipeline`")
        elif not self.pipeline:
            raise self.refuse("type", "is missing. Name a model, or give the steps of `pipeline`.")


@dataclass
class ModelDL(ModelConfig):
    """`mlp`, or a module that `register_model` has named."""

    batch_size: int | None = setting(None, Count | None)
    accumulate_grad_batches: int = setting(1, Count)
    max_epochs: int | None = setting(None, Count | None)
    early_stopping_patience: int | None = setting(None, NonNegativeInt | None)
    max_time: Any = setting(None, Annotated[str, Field(pattern=r"^\d+(:\d+){2,3}$")] | Positive | None)

    @property
    def max_seconds(self) -> float | None:
        """`max_time` is seconds, HH:MM:SS or DD:HH:MM:SS."""
        if not isinstance(self.max_time, str):
            return self.max_time
        parts = zip(reversed(self.max_time.split(":")), (1, 60, 3600, 86400), strict=False)
        return sum(int(count) * seconds for count, seconds in parts)


STOPPING = {"max_epochs": 100, "early_stopping_patience": 10}
"""For a neural model that comes without a config class of its own."""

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
