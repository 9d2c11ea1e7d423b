"""Sums up all that an experiment has finished: in its folder, and as what `run_experiment` returns."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from unified_trainer.report.reading import NOTES, RESULTS
from unified_trainer.utils.errors import quoted
from unified_trainer.utils.files import write_atomically
from unified_trainer_lightning.experiments.config import ExperimentConfig
from unified_trainer_lightning.experiments.dataset import TabularData
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.fold_run import FoldRun
from unified_trainer_lightning.experiments.leaks import find_leaks
from unified_trainer_lightning.experiments.plots import draw_plots
from unified_trainer_lightning.experiments.predictions import read_predictions
from unified_trainer_lightning.experiments.printing import (
    as_html,
    as_markdown,
    as_plain_text,
)
from unified_trainer_lightning.experiments.results import Finished, compute_results, without_probabilities
from unified_trainer_lightning.experiments.sections import ModelDL
from unified_trainer_lightning.experiments.stored import MARKDOWN, PREDICTIONS, write_record

_UNLIMITED = 1 << 20
_COLUMNS = ("model", "split", "regime", "metric", "mean", "stderr", "folds")


@dataclass(frozen=True, repr=False)
class ExperimentResult:
    """The results of an experiment. `print` and a notebook show the tables of the test split."""

    rows: list[dict[str, Any]]
    """The rows of `results.json`."""
    output_dir: Path | None
    """The experiment's folder, or None after a `fast_dev_run`, which keeps nothing."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the scores has to know, such as a feature that gives the target away."""
    _predictions: Callable[[], pd.DataFrame] = field(default=pd.DataFrame, compare=False)

    @cached_property
    def results(self) -> pd.DataFrame:
        """A frame with a row for each model, split, regime and metric. What is null is NaN."""
        lines = []
        for row in self.rows:
            line = {name: row[name] for name in _COLUMNS}
            line |= {f"fold_{fold}": value for fold, value in enumerate(row["values"])}
            if interval := row.get("difference"):
                line |= {"difference": interval["mean"], "low": interval["low"], "high": interval["high"]}
            lines.append(line)
        frame = pd.DataFrame(lines)
        return frame.astype(dict.fromkeys(frame.columns[4:].drop("folds"), float))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A frame of the validation and test predictions of every model, fold and seed."""
        return self._predictions()

    def __repr__(self) -> str:
        return as_plain_text(self.rows, self.notes, shutil.get_terminal_size((_UNLIMITED, 0)).columns)

    def _repr_html_(self) -> str:
        return as_html(self.rows, self.notes)


def write_summary(
    config: ExperimentConfig, dataset: TabularData, runs: Sequence[FoldRun], folds: int, root: Path
) -> ExperimentResult:
    """Write the tables and the plots of all that is finished, whichever process did it."""
    by_model_and_fold: dict[tuple[str, int], list[FoldRun]] = defaultdict(list)
    for run in runs:
        by_model_and_fold[run.name, run.fold.index].append(run)
    finished: dict[str, dict[int, Any]] = {model.label: {} for model in config.models}
    curves: dict[str, list[Path]] = {model.label: [] for model in config.models if isinstance(model, ModelDL)}
    for (name, fold), seed_runs in by_model_and_fold.items():
        if all(run.is_done() for run in seed_runs):
            files = (run.folder / PREDICTIONS for run in seed_runs)
            finished[name][fold] = [read_predictions(file, dataset.classes) for file in files]
            if name in curves:
                curves[name].append(seed_runs[0].folder / seed_runs[0].result()["chosen"])
    mode = config.trainer.run_mode
    groups = dataset.table[config.data.groups]
    metrics = runs[0].metrics.custom
    predictions = partial(_predictions_frame, finished, config, dataset)
    if mode == RunModes.FAST_DEV_RUN:
        first_fold = {name: {0: next(iter(by_fold.values()))} for name, by_fold in finished.items()}
        rows = compute_results(first_fold, 1, groups, None, metrics)
        return ExperimentResult(rows, root, list(_collect_notes(dataset, runs, first_fold)), predictions)
    baseline = None if mode == RunModes.DEBUG else config.baseline
    rows = compute_results(finished, folds, groups, baseline, metrics)
    notes = list(_collect_notes(dataset, runs, finished))
    lines = ",\n".join(json.dumps(row, allow_nan=False) for row in rows)
    write_atomically(root / RESULTS, f"[\n{lines}\n]\n")
    notes += draw_plots(root, finished, dataset.classes, curves)
    write_atomically(root / MARKDOWN, as_markdown(rows, notes))
    write_record(root / NOTES, {"notes": notes})
    return ExperimentResult(rows, root, notes, predictions)


def _collect_notes(dataset: TabularData, runs: Sequence[FoldRun], finished: Finished) -> Iterator[str]:
    yield from find_leaks(dataset)
    if dataset.ids:
        ids = quoted(dataset.ids, 50)
        yield f"Left out as ids or row numbers: {ids}. To use one, name it in `data.types`."
    for model in without_probabilities(finished):
        yield f"`{model}` gives no probabilities, so the metrics that need them are n/a."
    folds = {fold for by_fold in finished.values() for fold in by_fold}
    for model, by_fold in finished.items():
        if missing := sorted(folds - set(by_fold)):
            yield (
                f"`{model}` lacks the folds {', '.join(map(str, missing))}, so it has no mean to set "
                "beside the others'. Run those folds too."
            )
    if stale := dict.fromkeys(run.name for run in runs if run.key != run.current_key):
        yield (
            f"{quoted(stale)}: these saved models were trained with other code, yours or an earlier "
            "unified-trainer's. For current scores, run the experiment without `run_mode: test`."
        )


def _predictions_frame(finished: Finished, config: ExperimentConfig, dataset: TabularData) -> pd.DataFrame:
    id_column = config.data.id
    frames = []
    for model, by_fold in finished.items():
        for fold, by_seed in by_fold.items():
            for seed, splits in zip(config.seeds, by_seed, strict=True):
                for split in ("val", "test"):
                    frames.append(splits[split].to_frame(dataset, id_column, split, fold, seed, model=model))
    return pd.concat(frames, ignore_index=True)
