"""The plots of an experiment, as PNG files with a panel for each model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from unified_trainer.disk import whole_file
from unified_trainer.loggers.base import Row
from unified_trainer_lightning.experiments.logs import epoch_rows
from unified_trainer_lightning.experiments.metrics import predicted_classes
from unified_trainer_lightning.experiments.results import Finished

_MOST_POINTS, _MOST_NAMED = 5000, 12
_FILES = ("confusion.png", "roc.png", "predicted.png", "learning-curves.png")


def draw_plots(
    folder: Path, finished: Finished, classes: Sequence[str], trials: Mapping[str, list[Path]]
) -> None:
    """They pool the test rows of all folds, with the first seed. `trials` has the neural models' folders."""
    pooled = {}
    for model, by_fold in finished.items():
        if tests := [seeds[0]["test"] for seeds in by_fold.values()]:
            pooled[model] = [
                np.concatenate([getattr(one, name) for one in tests]) for name in ("y", "scores")
            ]
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)
    names = [" ".join(name.split())[:24] for name in classes]
    for name, draw in (
        {"confusion": _confusion, "roc": _roc}.items() if classes else [("predicted", _predicted)]
    ):
        with _panels(folder / f"{name}.png", list(pooled)) as panels:
            for axes, (y, scores) in zip(panels, pooled.values(), strict=True):
                draw(axes, y, scores, names)
    curves = {model: own for model, folders in trials.items() if any(own := list(map(epoch_rows, folders)))}
    if curves:
        with _panels(folder / "learning-curves.png", list(curves)) as panels:
            for axes, folds in zip(panels, curves.values(), strict=True):
                _curves(axes, folds)


@contextmanager
def _panels(path: Path, titles: Sequence[str]) -> Iterator[list[Any]]:
    across = min(3, len(titles))
    down = math.ceil(len(titles) / across)
    # A label with dollar signs would be set as a formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), whole_file(path) as scratch:
        figure = Figure((4 * across, 3.8 * down), layout="constrained")
        yield [figure.add_subplot(down, across, at, title=title) for at, title in enumerate(titles, 1)]
        figure.savefig(scratch, format="png", dpi=120)


def _confusion(axes: Any, y: Any, scores: Any, classes: Sequence[str]) -> None:
    count = len(classes)
    counts = np.bincount(y * count + predicted_classes(scores), minlength=count**2).reshape(count, count)
    shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if count <= _MOST_NAMED:
        axes.set_xticks(range(count), classes, rotation=30, ha="right")
        axes.set_yticks(range(count), classes)
        for (true, said), rows in np.ndenumerate(counts):
            axes.text(
                said,
                true,
                rows,
                ha="center",
                va="center",
                color="white" if shares[true, said] > 0.5 else "black",
            )


def _roc(axes: Any, y: Any, scores: Any, classes: Sequence[str]) -> None:
    shown = [1] if len(classes) == 2 else range(len(classes))
    shown = [one for one in shown if 0 < (y == one).sum() < len(y)]
    lines = [axes.plot(*roc_curve(y == one, scores[:, one])[:2])[0] for one in shown]
    axes.plot([0, 1], [0, 1], ":", color="gray")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    if 0 < len(lines) <= _MOST_NAMED:
        axes.legend(lines, [classes[one] for one in shown], loc="lower right")


def _predicted(axes: Any, y: Any, scores: Any, _: Sequence[str]) -> None:
    some = slice(None, None, math.ceil(len(y) / _MOST_POINTS))
    axes.scatter(y[some], scores[some], s=6, alpha=0.5)
    axes.axline((y.mean(), y.mean()), slope=1, linestyle=":", color="gray")
    axes.set(xlabel="true", ylabel="predicted")


def _curves(axes: Any, folds: Sequence[Sequence[Row]]) -> None:
    for rows in folds:
        for key, color in (("loss/train", "C0"), ("loss/val_all", "C1")):
            axes.plot(
                [row["epoch"] for row in rows],
                np.array([row[key] for row in rows], float),
                color,
                linewidth=1,
            )
    axes.legend(axes.lines[:2], ["training", "validation"], loc="upper right")
    axes.set(xlabel="epoch", ylabel="loss, with a line for each fold")
