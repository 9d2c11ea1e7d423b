"""A report's curves, as SVG. No user's text goes into them: titles and the legend are the page's."""

import colorsys
import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from unified_trainer.report.reading import RunLog, Series

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c564b")
_BUCKETS, _FEW = 600, 40


def color_of(index: int) -> str:
    """Return a run's colour. Past the palette, hues step by the golden ratio, so that none comes twice."""
    if index < len(_COLORS):
        return _COLORS[index]
    return to_hex(colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.85, 0.65))


def downsample(series: Series) -> tuple[Series, Series, Series]:
    """Return the mean, minimum and maximum of each bucket of steps, so that a spike stays visible."""
    steps, values = series
    starts = np.unique(np.linspace(0, len(steps), _BUCKETS, endpoint=False).astype(int))
    finite = np.isfinite(values)
    centres = np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps))
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.where(finite, values, 0), starts) / np.add.reduceat(finite * 1, starts)
    low, high = (Series(centres, pick.reduceat(values, starts)) for pick in (np.fmin, np.fmax))
    return Series(centres, means), low, high


def plot_svg(runs: Sequence[RunLog], name: str) -> bytes:
    figure = Figure((5.6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    for index, run in enumerate(runs):
        if name not in run.series:
            continue
        color, series = color_of(index), run.series[name]
        mean, low, high = downsample(series)
        axes.plot(*mean, color=color, linewidth=1.3, marker="." if len(mean.steps) <= _FEW else "")
        if len(series.steps) > _BUCKETS:
            axes.fill_between(*low, high.values, color=color, alpha=0.25, linewidth=0.8)
        for changes in (True, False):
            steps = [mark.step for mark in run.marks if mark.changes_backend == changes]
            height = axes.get_xaxis_transform()
            axes.vlines(steps, 0, 1, color, "dashed" if changes else "dotted", linewidth=1, transform=height)
    values = np.concatenate([run.series[name].values for run in runs if name in run.series])
    values = values[np.isfinite(values)]
    if name.endswith(("loss", "norm", "perplexity")) and len(values) and 0 < 20 * values.min() < values.max():
        axes.set_yscale("log")
    elif name in ("tokens_per_second", "data_wait", "mfu"):
        axes.set_ylim(0, 1.1 * values.max(initial=0) or 1)
    integer_ticks = MaxNLocator(6, integer=True, min_n_ticks=1)
    axes.xaxis.set(major_locator=integer_ticks, major_formatter=EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "report"}):
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
