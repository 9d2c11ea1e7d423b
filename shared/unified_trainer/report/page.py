"""The page. It has no script and loads nothing."""

import base64
import colorsys
import io
import json
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from unified_trainer.config.evaluation import STDERR
from unified_trainer.report.markup import Html, table, tag
from unified_trainer.report.reading import ExperimentLog, RunLog, Series, read_folder
from unified_trainer.report.samples import STYLE, rollouts_section, samples_section
from unified_trainer.report.scores import LEGEND, score_tables
from unified_trainer.utils.errors import InputError, write_failure
from unified_trainer.utils.files import write_atomically

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c564b")
_BUCKETS, _FEW = 600, 40
_TITLES = {
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "reward": "Reward",
    "completion_length": "Tokens in a completion",
    "entropy": "Entropy of a sampled token",
    "no_signal": "Share of groups with equal rewards",
    "cut_off": "Share of completions that were cut off",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens or rows a second",
    "data_wait": "Share of time waiting for data",
    "mfu": "FLOP utilisation",
}
_PLOTTED_IF_CHANGING = ("loss_scale", "skipped_steps")
_NOT_PLOTTED = ("eval_perplexity", "eval_bits_per_byte", "epoch")
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="unified-trainer">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 1200px;
       margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: .6em 0; font-variant-numeric: tabular-nums; display: block;
        overflow-x: auto }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #ddd }
section { display: grid; gap: 1.2em; grid-template-columns: repeat(auto-fill, minmax(min(100%, 380px), 1fr)) }
figure { margin: .6em 0 } figcaption { font-weight: 600 } img { max-width: 100% } p { color: #555 }
"""
_HEAD += f"{STYLE}</style>\n"


def write_report(folders: Sequence[Path], output: Path) -> None:
    if output.exists() and not (output.is_file() and _is_a_report(output)):
        raise InputError(f"{output} exists, and is no report. Name another file with `-o`.")
    found = [read_folder(folder) for folder in dict.fromkeys(folders)]
    parts = [tag("title", ", ".join(log.name for log in found)), tag("h1", "Report")]
    if runs := [log for log in found if isinstance(log, RunLog)]:
        parts += _runs_section(runs)
    parts += [part for log in found if isinstance(log, ExperimentLog) for part in _experiment_section(log)]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, (_HEAD + "\n".join(parts)).encode(errors="replace").decode())
    except OSError as error:
        raise write_failure(output, error) from error


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'name="generator" content="unified-trainer"' in file.read(400)


def _runs_section(runs: Sequence[RunLog]) -> Iterator[Html]:
    swatches = (tag("span", "■ ", style=f"color: {color_of(index)}") for index in range(len(runs)))
    labelled = [(tag("span", swatch, run.name), run) for swatch, run in zip(swatches, runs, strict=True)]
    scores = _scores_of(runs)
    head = ["Run", "Step", "Last loss", "Last evaluation", *scores, "Backends"]
    rows = ([label, *_summary(run, scores)] for label, run in labelled)
    yield table(head, rows, style="white-space: nowrap")
    names = _names_to_plot(runs, scores)
    plots = (_figure(_TITLES.get(name, name), "svg+xml", _plot_svg(runs, name)) for name in names)
    yield tag("section", *plots)
    lines = "A dashed line marks a change of backend, and a dotted one any other resume."
    errors = " The band around a task's score reaches one standard error to each side." if scores else ""
    yield tag("p", f"{lines} Of a long run, the line is the mean and the band the range.{errors}")
    yield from samples_section(labelled)
    yield from rollouts_section(labelled)
    if marks := [[label, f"{mark.step:,}", mark.text] for label, run in labelled for mark in run.marks]:
        yield from (tag("h2", "Resumes"), table(["Run", "After step", "Event"], marks))
    yield from _configs_section([(label, run.config) for label, run in labelled if run.config])


def _scores_of(runs: Sequence[RunLog]) -> list[str]:
    """Return the names of the metrics that come with a standard error."""
    return list(dict.fromkeys(name for run in runs for name in run.series if name + STDERR in run.series))


def _summary(run: RunLog, scores: Sequence[str]) -> list[str]:
    step = max((int(series.steps[-1]) for series in run.series.values()), default=0)
    losses = (_last_value(run.series[name]) if name in run.series else "" for name in ("loss", "eval_loss"))
    return [f"{step:,}", *losses, *(_last_score(run, name) for name in scores), " → ".join(run.backends)]


def _last_score(run: RunLog, name: str) -> str:
    if name not in run.series:
        return ""
    error = _errors_of(run, name).values[-1]
    return _last_value(run.series[name]) + (f" ± {error:.4f}" if np.isfinite(error) else "")


def _errors_of(run: RunLog, name: str) -> Series:
    """Return the standard error at each step of a metric, which is NaN where it is not known."""
    steps, known = run.series[name].steps, dict(zip(*run.series.get(name + STDERR, ((), ())), strict=True))
    return Series(steps, np.array([known.get(step, np.nan) for step in steps]))


def _last_value(series: Series) -> str:
    """Format the last value, or say since when a run has diverged, which its curve cannot show."""
    since = np.flatnonzero(np.isfinite(series.values)).max(initial=-1) + 1
    if since < len(series.steps):
        return f"not finite since step {series.steps[since]:,.0f}"
    return f"{series.values[-1]:.4f}"


def _names_to_plot(runs: Sequence[RunLog], scores: Sequence[str]) -> list[str]:
    known = (name for run in runs for name, (_, values) in run.series.items() if np.isfinite(values).any())
    left_out = {*_NOT_PLOTTED, *(name + STDERR for name in scores)}
    names = dict.fromkeys(name for name in known if name not in left_out)
    for name in _PLOTTED_IF_CHANGING:
        if len({value for run in runs if name in run.series for value in set(run.series[name].values)}) < 2:
            names.pop(name, None)
    order = dict.fromkeys(["loss", "eval_loss", *scores, *_TITLES, *names])
    return [name for name in order if name in names]


def _configs_section(configs: Sequence[tuple[Html, dict[str, Any]]]) -> Iterator[Html]:
    names = dict.fromkeys(name for _, config in configs for name in config if name != "output_dir")
    rows = [[name, *(_format_value(config.get(name, "")) for _, config in configs)] for name in names]
    if len(configs) > 1:
        yield tag("h2", "Differences between the configs")
        differing = [row for row in rows if len(set(row[1:])) > 1]
        head = ["Field", *(label for label, _ in configs)]
        yield table(head, differing) if differing else tag("p", "None.")
    if shared := [row[:2] for row in rows if len(set(row[1:])) == 1]:
        title = "What the configs share" if len(configs) > 1 else "The config"
        yield tag("details", tag("summary", title), table(["Field", "Value"], shared))


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _experiment_section(experiment: ExperimentLog) -> Iterator[Html]:
    yield tag("h2", experiment.name)
    yield from (tag("p", text) for text in (LEGEND, *experiment.notes))
    for title, (head, *body) in score_tables(experiment.results, ("test", "val")):
        yield tag("h3", title)
        yield table(head, body, style="white-space: nowrap")
    for name, content in experiment.plots.items():
        yield _figure(name, "png", content)


def _figure(title: str, kind: str, content: bytes) -> Html:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return tag("figure", tag("figcaption", title), Html(f'<img alt="{escape(title)}" src="{source}">'))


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


def _plot_svg(runs: Sequence[RunLog], name: str) -> bytes:
    """Draw one metric of all runs. No user's text goes into the SVG: the title and legend are the page's."""
    figure = Figure((5.6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    for index, run in enumerate(runs):
        if name not in run.series:
            continue
        color, series = color_of(index), run.series[name]
        mean, low, high = downsample(series)
        axes.plot(*mean, color=color, linewidth=1.3, marker="." if len(mean.steps) <= _FEW else "")
        if name + STDERR in run.series:
            errors = downsample(_errors_of(run, name))[0].values
            bounds = mean.steps, mean.values - errors, mean.values + errors
            if len(mean.steps) == 1:  # A band would have no width.
                axes.vlines(*bounds, color, alpha=0.3, linewidth=6)
            axes.fill_between(*bounds, color=color, alpha=0.15, linewidth=0)
        elif len(series.steps) > _BUCKETS:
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
