"""What a report shows of a folder. It only reads, so the run may still be going."""

import json
import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.config.fields import flatten
from unified_trainer.config.files import read_config
from unified_trainer.config.stored import CONFIG
from unified_trainer.engine.protocol import Array
from unified_trainer.loggers.base import Row
from unified_trainer.loggers.files import METRICS, SAMPLES, parse_row
from unified_trainer.loggers.starts import read_starts
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)

RESULTS, NOTES = "results.json", "notes.json"
RESULTS_VERSION = 1
"""The format version of the rows of `results.json`."""


class Series(NamedTuple):
    steps: Array
    values: Array
    """NaN where the log has null."""


class Mark(NamedTuple):
    step: int
    text: str
    changes_backend: bool


class Answer(NamedTuple):
    text: str | None
    """None if the model's output was not finite."""
    is_cut_off: bool


class Rollout(NamedTuple):
    """A completion that GRPO trained on."""

    step: int
    prompt: str
    answer: Answer
    rewards: dict[str, Any]
    """The sum as `reward`, and then each by its name."""


@dataclass
class RunLog:
    name: str
    series: dict[str, Series]
    marks: list[Mark]
    backends: list[str]
    config: dict[str, Any] = field(default_factory=dict)
    """The config's values by dotted name. A `Trainer`'s folder has none."""
    samples: dict[str, dict[int, Answer]] = field(default_factory=dict)
    """The answers, by prompt and step."""
    rollouts: list[Rollout] = field(default_factory=list)


@dataclass
class ExperimentLog:
    name: str
    results: list[dict[str, Any]]
    notes: list[str]
    plots: dict[str, bytes]
    """PNG files, by name."""


def read_folder(folder: Path) -> RunLog | ExperimentLog:
    if (folder / METRICS).is_file():
        return _read_run(folder)
    if not (folder / RESULTS).is_file():
        raise InputError(
            f"{folder} has no {METRICS} or {RESULTS}. Name the `output_dir` of a run, or of an experiment "
            "that has finished a fold. `fit` on torch and MLX logs only if it has an `output_dir`."
        )
    return _read_experiment(folder)


def _read_run(folder: Path) -> RunLog:
    columns: dict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))
    backends: list[str] = []
    changes: dict[int, Mark] = {}
    before = 0
    for row in _rows(folder / METRICS):
        step = row["step"]
        for name, value in row.items():
            if value is None or type(value) in (float, int):
                steps, values = columns[name]
                steps.append(step)
                values.append(math.nan if value is None else value)
        if (backend := row.get("backend")) and [backend] != backends[-1:]:
            if backends:
                changes[step] = Mark(before, f"Went on with {backend}", True)
            backends.append(backend)
        before = step
    series = {name: Series(*map(np.array, pair)) for name, pair in columns.items() if name != "step"}
    config = flatten(read_config(folder / CONFIG)) if (folder / CONFIG).is_file() else {}
    return RunLog(str(folder), series, _marks(folder, changes), backends, config, *_read_samples(folder))


def _read_samples(folder: Path) -> tuple[dict[str, dict[int, Answer]], list[Rollout]]:
    def is_sample(row: Row) -> bool:
        return isinstance(row.get("prompt"), str) and isinstance(row.get("completion", 0), str | None)

    samples: dict[str, dict[int, Answer]] = {}
    rollouts = []
    if (folder / SAMPLES).is_file():
        for row in _rows(folder / SAMPLES, is_sample, ", a `prompt` and a `completion`"):
            answer = Answer(row["completion"], row.get("is_cut_off") is True)
            if isinstance(rewards := row.get("rewards"), dict):
                rewards = {"reward": row.get("reward")} | (rewards if len(rewards) > 1 else {})
                rollouts.append(Rollout(row["step"], row["prompt"], answer, rewards))
            else:
                samples.setdefault(row["prompt"], {})[row["step"]] = answer
    return samples, rollouts


def _rows(path: Path, fits: Callable[[Row], bool] = bool, also: str = "") -> Iterator[Row]:
    """Yield the rows that fit, and warn of other lines. `also` says what a row needs besides its step."""
    unread = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if (row := parse_row(line)) and fits(row):
                yield row
            elif line.strip() and line.endswith((b"\n", b"\r")):  # The last may still be being written.
                unread.append(number)
    if unread:
        rule = f"Each must be a JSON object with an integer `step`{also}."
        log.warning("Left out %d of the lines of %s, first line %d. %s", len(unread), path, unread[0], rule)


def _marks(folder: Path, changes: dict[int, Mark]) -> list[Mark]:
    """Return the resumes. `changes`, which the rows show by step, count only before the recorded starts."""
    starts = read_starts(folder)
    first = starts[0].step if starts else math.inf
    marks = [mark for step, mark in changes.items() if step <= first]
    for start in starts:
        if start.after:
            devices = f" on {start.devices} devices" if start.devices > 1 else ""
            is_other = start.after != start.backend
            verb = f"Changed from {start.after} to" if is_other else "Resumed with"
            marks.append(Mark(start.step, f"{verb} {start.backend}{devices}", is_other))
    return marks


def _read_experiment(folder: Path) -> ExperimentLog:
    needed = {"model", "split", "regime", "metric", "mean", "stderr", "folds"}
    needed |= {"values", "missing_folds", "rows", "groups"}
    try:
        results = json.loads((folder / RESULTS).read_bytes())
        notes = json.loads((folder / NOTES).read_bytes())["notes"] if (folder / NOTES).exists() else []
    except (ValueError, KeyError, TypeError):
        results, notes = None, []
    rows = [row for row in results if isinstance(row, dict)] if isinstance(results, list) else []
    if later := [row["format_version"] for row in rows if row.get("format_version", 1) != RESULTS_VERSION]:
        raise InputError(f"{folder / RESULTS} has format version {later[0]}. Upgrade unified-trainer.")
    if rows != results or not all(needed <= row.keys() for row in rows):
        fix = "Run the experiment again to write them."
        raise InputError(f"{folder} holds no experiment's {RESULTS} and {NOTES}. {fix}")
    plots = {path.stem: path.read_bytes() for path in sorted(folder.glob("*.png"))}
    return ExperimentLog(str(folder), rows, notes, plots)
