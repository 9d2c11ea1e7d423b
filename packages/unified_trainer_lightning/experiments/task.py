"""What one trial learns from, and what a fitted model offers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from numpy.typing import NDArray

from unified_trainer.loggers.base import Row
from unified_trainer_lightning.experiments.features import Matrix
from unified_trainer_lightning.experiments.logs import Logs
from unified_trainer_lightning.experiments.metrics import Floats
from unified_trainer_lightning.experiments.search import Trial


@dataclass(frozen=True)
class Part:
    """Some rows of the table."""

    x: Matrix
    """Their features, as [rows, features]."""
    y: NDArray[Any]
    """Each row's class, counted from 0, or its quantity. Zeros for new rows."""
    table: pd.DataFrame
    """Their columns."""

    def __len__(self) -> int:
        return len(self.y)

    def only(self, rows: Any) -> "Part":
        return Part(self.x[rows], self.y[rows], self.table.iloc[rows])


@dataclass(frozen=True)
class Task:
    trial: Trial
    folder: Path
    train: Part
    val: Part
    """Empty in a refit."""
    regimes: Mapping[str, Any]
    """Of the validation rows."""
    classes: list[str]
    monitor: str
    logs: Logs
    datamodule: str | None = None
    history: Sequence[Row] = ()
    """For a refit, the row of each epoch that the chosen model had."""


Predictor = Callable[[Part], Floats]
"""Probabilities as [rows, classes], or quantities as [rows]."""


class Fit(NamedTuple):
    predictor: Predictor
    metrics: Mapping[str, float]
    """On the validation rows."""
    record: Mapping[str, Any]
    """What opening it again takes, besides its files."""
