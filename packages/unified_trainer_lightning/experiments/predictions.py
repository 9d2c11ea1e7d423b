"""A model's outputs for some rows, and their files. Those are for spreadsheets too, so text stays text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.loggers.files import escape_formula
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import atomic_file
from unified_trainer_lightning.experiments import Floats
from unified_trainer_lightning.experiments.dataset import TabularData

_TAKEN = ("row", "label", "prediction", "prediction_prob", "eval_regime", "eval_type", "fold_index", "seed")


@dataclass(frozen=True)
class Scores:
    """A model's outputs, with None for what it cannot give. They add and divide, for a mean over models."""

    predictions: Floats
    """Quantities as [rows], or the fraction of the votes for each class as [rows, classes]."""
    probabilities: Floats | None = None
    """The probabilities, as [rows, classes]."""
    decisions: Floats | None = None
    """The `decision_function` of a model without probabilities, as [rows, classes]."""

    @classmethod
    def from_outputs(cls, outputs: Floats) -> "Scores":
        """Return the scores of quantities as [rows], or of probabilities as [rows, classes]."""
        if outputs.ndim == 1:
            return cls(outputs)
        return cls(one_hot(outputs.argmax(1), outputs.shape[1]), outputs)

    @property
    def rows(self) -> int:
        return len(self.predictions)

    @property
    def classes(self) -> int:
        """The number of classes, which is 0 for a regression."""
        return self.predictions.shape[1] if self.predictions.ndim == 2 else 0

    @property
    def ranking(self) -> Floats | None:
        """The scores that order the rows for each class, as a ROC curve needs them."""
        return self.decisions if self.probabilities is None else self.probabilities

    @cached_property
    def predicted(self) -> NDArray[Any]:
        """The predicted quantity or class of each row. Where models disagree, their mean ranking decides."""
        if not self.classes:
            return self.predictions
        voted = self.predictions.argmax(1)
        if self.ranking is None:
            return voted
        return np.where(self.predictions.max(1) == 1, voted, self.ranking.argmax(1))

    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self._arrays if array is not None)

    def take(self, rows: Any) -> "Scores":
        others = (None if array is None else array[rows] for array in self._arrays[1:])
        return Scores(self.predictions[rows], *others)

    def __add__(self, other: "Scores") -> "Scores":
        pairs = zip(self._arrays[1:], other._arrays[1:], strict=True)
        others = (None if left is None or right is None else left + right for left, right in pairs)
        return Scores(self.predictions + other.predictions, *others)

    def __truediv__(self, count: float) -> "Scores":
        others = (None if array is None else array / count for array in self._arrays[1:])
        return Scores(self.predictions / count, *others)

    @property
    def _arrays(self) -> tuple[Floats | None, ...]:
        return self.predictions, self.probabilities, self.decisions


def one_hot(labels: NDArray[Any], classes: int) -> Floats:
    return (labels[:, None] == np.arange(classes)).astype(float)


@dataclass(frozen=True)
class Predictions:
    """The targets and the scores of one split of one fold."""

    rows: NDArray[np.int64]
    """The rows' indices among the file's records."""
    y: NDArray[Any]
    scores: Scores
    regimes: NDArray[np.object_]

    def to_frame(
        self, dataset: TabularData, id_column: str | None, split: str, fold: int, seed: int, **first: str
    ) -> pd.DataFrame:
        """Return the lines of a predictions file, with the columns `first` in front of the labels."""
        label = np.array(dataset.classes, object)[self.y] if dataset.classes else self.y
        columns = {**first, "label": label, **score_columns(self.scores, dataset.classes)}
        columns |= {"eval_regime": self.regimes, "eval_type": split, "fold_index": fold, "seed": seed}
        return join_table_columns(columns, dataset.table.loc[self.rows], [id_column, *dataset.groups])


def score_columns(scores: Scores, classes: Sequence[str]) -> dict[str, Any]:
    """Return the columns of some scores. Probabilities that a model cannot give are NaN.

    `prediction_prob` is that of the positive class, or of the predicted one among more, or the value.
    """
    if not classes:
        return {"prediction": scores.predicted, "prediction_prob": scores.predicted}
    probs = scores.probabilities
    if probs is None:
        probs = np.full((scores.rows, len(classes)), np.nan)
    columns = {
        "prediction": np.array(classes, object)[scores.predicted],
        "prediction_prob": probs[np.arange(scores.rows), 1 if len(classes) == 2 else scores.predicted],
        **{f"prob_{name}": probs[:, index] for index, name in enumerate(classes)},
    }
    if scores.decisions is not None:
        columns |= {f"decision_{name}": scores.decisions[:, index] for index, name in enumerate(classes)}
    return columns


def join_table_columns(
    columns: Mapping[str, Any], table: pd.DataFrame, names: Sequence[str | None]
) -> pd.DataFrame:
    """Return a frame of `columns` and the table's columns `names`, which get a prefix where names clash."""
    added = {}
    for name in filter(None, names):
        is_taken = name in (*columns, *_TAKEN) or re.sub("^decision_", "prob_", name) in columns
        added[f"data_{name}" if is_taken else name] = table[name].to_numpy()
    return pd.DataFrame({"row": table.index.to_numpy(), **columns, **added})


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    texts = {name: _as_texts(column) for name, column in frame.items() if column.dtype.kind == "O"}
    with atomic_file(path) as scratch:
        frame.assign(**texts).rename(columns=escape_formula).to_csv(scratch, index=False, lineterminator="\n")


def _as_texts(column: pd.Series) -> NDArray[np.object_]:
    codes, distinct = pd.factorize(column)
    return np.array([escape_formula(text) for text in distinct], object)[codes]


def read_predictions(path: Path, classes: Sequence[str]) -> dict[str, Predictions]:
    """Return the rows of each split."""
    names = {kind: [f"{kind}_{name}" for name in classes] for kind in ("prob", "decision")}
    dtypes = {"row": np.int64, "eval_regime": str, "eval_type": str}
    dtypes |= dict.fromkeys(("label", "prediction"), str if classes else float)
    dtypes |= dict.fromkeys((*names["prob"], *names["decision"]), float)
    try:
        frame = pd.read_csv(
            path,
            usecols=dtypes.__contains__,
            dtype=dtypes,
            keep_default_na=False,
            na_values=dict.fromkeys(names["prob"], ("",)),
        )
        y, predicted = (_encode_labels(frame[name], classes) for name in ("label", "prediction"))
        scores = Scores(predicted)
        if classes:
            probs = frame[names["prob"]].to_numpy()
            decisions = frame[names["decision"]].to_numpy() if names["decision"][0] in frame else None
            has_probs = not np.isnan(probs).all()
            scores = Scores(one_hot(predicted, len(classes)), probs if has_probs else None, decisions)
        rows, regimes = frame["row"].to_numpy(), frame["eval_regime"].to_numpy(object)
        splits = frame.groupby("eval_type").indices
    except (ValueError, KeyError, OSError) as error:
        raise InputError(f"{path} cannot be read ({error}). Remove it, and it is made anew.") from None
    return {name: Predictions(rows[i], y[i], scores.take(i), regimes[i]) for name, i in splits.items()}


def _encode_labels(column: pd.Series, classes: Sequence[str]) -> NDArray[Any]:
    """Return the index of each class, or the quantities of a regression."""
    if not classes:
        return column.to_numpy()
    indices = pd.Index(map(escape_formula, classes)).get_indexer(column.to_numpy())
    if (indices < 0).any():
        raise ValueError(f"a {column.name} is no class")
    return indices
