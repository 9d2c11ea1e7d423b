"""What passes between an experiment and the fit of one trial: its rows, its loggers and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.loggers.base import Row
from unified_trainer_lightning.experiments.custom_metrics import CustomMetric
from unified_trainer_lightning.experiments.features import Matrix
from unified_trainer_lightning.experiments.logs import Logs
from unified_trainer_lightning.experiments.metrics import named_metrics
from unified_trainer_lightning.experiments.scores import Floats, Scores
from unified_trainer_lightning.experiments.search import Trial


@dataclass(frozen=True)
class Subset:
    """Some rows of the table."""

    x: Matrix
    """The features, as [rows, features]."""
    y: NDArray[Any]
    """Each row's class, counted from 0, or its quantity. Zeros for new rows."""
    table: pd.DataFrame
    """The rows as the table has them."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> "Subset":
        return Subset(self.x[rows], self.y[rows], self.table.iloc[rows])


@dataclass(frozen=True)
class FitInputs:
    """The data and the settings for fitting one trial."""

    trial: Trial
    folder: Path
    train: Subset
    val: Subset
    """The validation rows, of which a refit has none."""
    regimes: NDArray[np.object_]
    """The regime of each validation row."""
    classes: int
    """The number of classes, which is 0 for a regression."""
    monitor: str
    custom_metrics: Sequence[CustomMetric]
    logs: Logs
    datamodule: str | None = None
    history: Sequence[Row] = ()
    """The chosen model's log row for each epoch, if this is a refit."""

    def val_metrics(self, scores: Scores) -> dict[str, float]:
        """Return the metrics of the validation rows, or of as many of the first as have scores."""
        rows = slice(scores.rows)
        return named_metrics("val", self.val.y[rows], scores, self.regimes[rows], self.custom_metrics)


class TargetScale(NamedTuple):
    """Standardises a regression's target for a built-in model. A trial's record has it under `target`."""

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, y: Floats) -> "TargetScale":
        return cls(float(y.mean()), float(y.std()) or 1.0)

    def standardise(self, subset: Subset) -> Subset:
        """Standardise the target. Rounding makes it equal in any unit, as trees amplify the last bit."""
        return replace(subset, y=np.round((subset.y - self.mean) / self.std, 7))

    def restore(self, outputs: Floats) -> Floats:
        """Return a model's outputs in the target's unit. The default scale leaves them as they are."""
        return outputs * self.std + self.mean


Predictor = Callable[[Subset], Scores]


class FitResult(NamedTuple):
    """The result of fitting one trial."""

    predictor: Predictor
    metrics: Mapping[str, float]
    """The metrics on the validation rows."""
    record: Mapping[str, Any]
    """The values that loading the model needs, besides its files."""
