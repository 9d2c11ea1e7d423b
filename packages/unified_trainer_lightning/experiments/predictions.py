"""Files of predictions. They are meant for spreadsheets too, so text in them stays text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unified_trainer.disk import whole_file
from unified_trainer.errors import InputError
from unified_trainer.loggers.files import as_text
from unified_trainer_lightning.experiments.metrics import Floats, predicted_classes

PREDICTIONS = "trial_level_test_results.csv"
_OWN = ("row", "label", "prediction", "prediction_prob", "eval_regime", "eval_type", "fold_index", "seed")


@dataclass(frozen=True)
class Predicted:
    """The rows of one split of one fold."""

    rows: NDArray[np.int64]
    """Their places among the file's records."""
    y: NDArray[Any]
    scores: Floats
    regimes: NDArray[np.object_]


def score_columns(scores: Floats, classes: Sequence[str]) -> dict[str, Any]:
    """`prediction_prob` is that of the positive class, or of the predicted one among more, or the value."""
    if not classes:
        return {"prediction": scores, "prediction_prob": scores}
    return {
        "prediction": np.array(classes, object)[predicted_classes(scores)],
        "prediction_prob": scores[:, 1] if len(classes) == 2 else scores.max(1),
        **{f"prob_{name}": scores[:, at] for at, name in enumerate(classes)},
    }


def with_columns(own: Mapping[str, Any], table: pd.DataFrame, names: Sequence[str | None]) -> pd.DataFrame:
    """Adds some of the table's, under other names where ours are in the way."""
    theirs = {f"{'data_' * (name in (*own, *_OWN))}{name}": table[name].to_numpy() for name in names if name}
    return pd.DataFrame({"row": table.index.to_numpy(), **own, **theirs})


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    texts = {name: _as_texts(column) for name, column in frame.items() if column.dtype.kind == "O"}
    with whole_file(path) as scratch:
        frame.assign(**texts).rename(columns=as_text).to_csv(scratch, index=False, lineterminator="\n")


def _as_texts(column: pd.Series) -> NDArray[np.object_]:
    codes, distinct = pd.factorize(column)
    return np.array([as_text(one) for one in distinct], object)[codes]


def read_predictions(path: Path, classes: Sequence[str]) -> dict[str, Predicted]:
    """By split."""
    names = [f"prob_{name}" for name in classes] or ["prediction_prob"]
    types = {"row": np.int64, "label": str if classes else float, "eval_regime": str, "eval_type": str}
    types |= dict.fromkeys(names, float)
    try:
        frame = pd.read_csv(path, usecols=list(types), dtype=types, keep_default_na=False)
        y = frame["label"].to_numpy()
        y = pd.Index(map(as_text, classes)).get_indexer(y) if classes else y
        if classes and (y < 0).any():
            raise ValueError("a label is no class")
    except (ValueError, OSError) as error:
        raise InputError(f"{path} cannot be read ({error}). Remove it, and it is made anew.") from None
    scores, regimes = frame[names if classes else names[0]].to_numpy(), frame["eval_regime"].to_numpy(object)
    rows = frame["row"].to_numpy()
    return {
        split: Predicted(rows[own], y[own], scores[own], regimes[own])
        for split, own in frame.groupby("eval_type").indices.items()
    }
