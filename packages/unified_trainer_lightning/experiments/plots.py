"""The plots of an experiment, as PNG files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.layout_engine import TightLayoutEngine
from sklearn.metrics import roc_curve

from unified_trainer.loggers.base import Row
from unified_trainer.utils.files import atomic_file
from unified_trainer_lightning.experiments import Floats
from unified_trainer_lightning.experiments.predictions import Predictions
from unified_trainer_lightning.experiments.results import Finished
from unified_trainer_lightning.experiments.stored import PLOTS
from unified_trainer_lightning.experiments.trial import epoch_rows

_MAX_POINTS = 5000
_MAX_NAMED_CLASSES = 12
_MAX_ROC_PANELS = 8
_FALSE_POSITIVE_RATES = np.linspace(0, 1, 501)

Tests = Mapping[str, Sequence[Sequence[Predictions]]]
"""The test predictions by model, fold and seed."""

_MAX_LABEL_LENGTH = 24


def draw_plots(
    folder: Path, finished: Finished, classes: Sequence[str], trials: Mapping[str, list[Path]]
) -> list[str]:
    """Draw the test rows of the folds that all models have, and return what a reader has to know of that.

    `trials` has the neural models' folders.
    """
    for name in PLOTS:
        (folder / name).unlink(missing_ok=True)
    shared = sorted(set.intersection(*map(set, finished.values())))
    named_classes = classes if len(classes) <= _MAX_NAMED_CLASSES else []
    labels = _PlotLabels({"model": list(finished), "class": named_classes})
    titles = dict(zip(finished, labels.shown["model"], strict=True))
    tests = {
        titles[model]: [[seed["test"] for seed in by_fold[fold]] for fold in shared]
        for model, by_fold in finished.items()
    }
    curves = {titles[model]: list(map(epoch_rows, folders)) for model, folders in trials.items()}
    # A label with dollar signs would be set as a formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "font.family": labels.families}):
        if shared:
            _draw_pooled(folder, tests, labels.shown["class"], len(classes))
        if shared and classes:
            _draw_roc(folder / "roc.png", tests, labels.shown["class"], len(classes))
        if curves := {title: folds for title, folds in curves.items() if any(folds)}:
            with _panels(folder / "learning-curves.png", list(curves)) as panels:
                for axes, folds in zip(panels, curves.values(), strict=True):
                    _draw_curves(axes, folds)
    return labels.notes


@contextmanager
def _panels(path: Path, titles: Sequence[str]) -> Iterator[list[Any]]:
    """Yield an axes for each title, and then save their figure."""
    columns = 2 if len(titles) == 4 else min(3, len(titles))
    rows = math.ceil(len(titles) / columns)
    with atomic_file(path) as scratch:
        figure = Figure((4 * columns, 3.8 * rows), dpi=120)
        FigureCanvasAgg(figure)
        yield [figure.add_subplot(rows, columns, index, title=title) for index, title in enumerate(titles, 1)]
        TightLayoutEngine().execute(figure)  # A figure with an engine of its own is drawn twice.
        figure.savefig(scratch, format="png", pil_kwargs={"compress_level": 3})


def _draw_pooled(folder: Path, tests: Tests, names: Sequence[str], classes: int) -> None:
    """Draw a panel for each model, with the first seed's predictions in all folds."""
    with _panels(folder / ("confusion.png" if classes else "predicted.png"), list(tests)) as panels:
        for axes, folds in zip(panels, tests.values(), strict=True):
            y = np.concatenate([seeds[0].y for seeds in folds])
            predicted = np.concatenate([seeds[0].scores.predicted for seeds in folds])
            if classes:
                _draw_confusion(axes, y, predicted, names, classes)
            else:
                _draw_scatter(axes, y, predicted)


def _draw_confusion(axes: Any, y: Any, predicted: Any, names: Sequence[str], classes: int) -> None:
    counts = np.bincount(y * classes + predicted, minlength=classes**2).reshape(classes, classes)
    fractions = counts / np.maximum(1, counts.sum(1, keepdims=True))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set(xlabel="predicted", ylabel="true")
    if names:
        axes.set_xticks(range(classes), names, rotation=30, ha="right")
        axes.set_yticks(range(classes), names)
        for (true, guess), rows in np.ndenumerate(counts):
            color = "white" if fractions[true, guess] > 0.5 else "black"
            axes.text(guess, true, rows, ha="center", va="center", color=color)


def _draw_scatter(axes: Any, y: Any, predicted: Any) -> None:
    some = slice(None, None, math.ceil(len(y) / _MAX_POINTS))
    axes.scatter(y[some], predicted[some], s=6, alpha=0.5)
    axes.axline((y.mean(), y.mean()), slope=1, linestyle=":", color="gray")
    axes.set(xlabel="true", ylabel="predicted")


def _draw_roc(path: Path, tests: Tests, names: Sequence[str], classes: int) -> None:
    """Overlay the models that rank rows. More than two classes get their macro mean, then a panel each."""
    ranked = {
        title: [seed for seeds in folds for seed in seeds]
        for title, folds in tests.items()
        if all(seed.scores.ranking is not None for seeds in folds for seed in seeds)
    }
    if not ranked:
        return
    panels = {f"ROC of {names[1]}": [1]} if classes == 2 else {"ROC, macro mean": list(range(classes))}
    if 2 < classes <= _MAX_ROC_PANELS:
        panels |= {f"{name} against the rest": [index] for index, name in enumerate(names)}
    with _panels(path, list(panels)) as all_axes:
        for axes, class_ids in zip(all_axes, panels.values(), strict=True):
            lines, legend = [], []
            for index, (title, fits) in enumerate(ranked.items()):
                if roc := _mean_roc(fits, class_ids):
                    rates, area = roc
                    style = ("-", "--", "-.")[index // 10 % 3]  # There are ten colours.
                    lines += axes.plot([0, *_FALSE_POSITIVE_RATES], [0, *rates], f"C{index}", linestyle=style)
                    legend.append(f"{title} ({area:.3f})")
            axes.plot([0, 1], [0, 1], ":", color="gray")
            axes.set(xlabel="false positive rate", ylabel="true positive rate")
            axes.legend(lines, legend, loc="lower right", title="AUROC")


def _mean_roc(fits: Sequence[Predictions], class_ids: Sequence[int]) -> tuple[Floats, float] | None:
    """Return the mean true positive rates over the fits and these classes, and the mean area.

    Scores of different folds are on different scales, so one curve of them all would lie too low.
    """
    rates, areas = [], []
    for fit in fits:
        ranking = fit.scores.ranking
        assert ranking is not None
        if all(0 < (fit.y == index).sum() < len(fit.y) for index in class_ids):
            for index in class_ids:
                false, true, _ = roc_curve(fit.y == index, ranking[:, index])
                rates.append(np.interp(_FALSE_POSITIVE_RATES, false, true))
                areas.append(np.trapezoid(true, false))
    return (np.mean(rates, 0), float(np.mean(areas))) if rates else None


def _draw_curves(axes: Any, folds: Sequence[Sequence[Row]]) -> None:
    for rows in folds:
        for key, color in (("loss/train", "C0"), ("loss/val_all", "C1")):
            losses = np.array([row[key] for row in rows], float)
            axes.plot([row["epoch"] for row in rows], losses, color, linewidth=1)
    axes.legend(axes.lines[:2], ["training", "validation"], loc="upper right")
    axes.set(xlabel="epoch", ylabel="loss, with a line for each fold")


class _PlotLabels:
    """Finds fonts for the names. A name that none can draw becomes a number, which a note explains."""

    def __init__(self, names: Mapping[str, Sequence[str]]) -> None:
        """Prepare a list of names for each kind of thing, such as "class"."""
        self.shown = {kind: list(map(_shorten, names[kind])) for kind in names}
        characters = {char for labels in self.shown.values() for char in "".join(labels)}
        self.families, lacking = _find_fonts(characters)
        self.notes: list[str] = []
        for kind, labels in self.shown.items():
            undrawable = {index for index, label in enumerate(labels) if lacking & set(label)}
            ambiguous = {index for index, label in enumerate(labels) if labels.count(label) > 1}
            unclear = sorted(undrawable | ambiguous)
            for index in unclear:
                labels[index] = f"{kind} {index + 1}"
            if unclear:
                legend = ", ".join(f"{labels[index]} is `{names[kind][index]}`" for index in unclear)
                reason = " No installed font can draw them." if undrawable else ""
                self.notes.append(f"In the plots, {legend}.{reason}")


def _shorten(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _MAX_LABEL_LENGTH else name[: _MAX_LABEL_LENGTH - 1] + "…"


def _find_fonts(characters: set[str]) -> tuple[list[str], set[str]]:
    """Return the font families to try in turn, and the characters that none of them has."""
    families = list(matplotlib.rcParams["font.family"])
    lacking = characters - _drawable(font_manager.findfont(font_manager.FontProperties()), characters)
    if not lacking:
        return families, lacking
    # Matplotlib lists the fonts once and for all, so it misses any that was installed later.
    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        if _drawable(path, lacking):
            manager.addfont(path)
    for font in sorted(manager.ttflist, key=lambda font: (font.name, font.fname)):
        # "Last Resort" has a placeholder for every character.
        is_plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if lacking and is_plain and font.name not in families and (found := _drawable(font.fname, lacking)):
            families.append(font.name)
            lacking -= found
    return families, lacking


def _drawable(path: str, characters: set[str]) -> set[str]:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return set()
    return {char for char in characters if font.scalable and font.get_char_index(ord(char))}
