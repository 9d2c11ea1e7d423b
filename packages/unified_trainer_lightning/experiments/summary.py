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
from unified_trainer.utils.errors import listed
from unified_trainer.utils.files import write_atomically
from unified_trainer_lightning.experiments.config import ExperimentConfig
from unified_trainer_lightning.experiments.enums import RunModes
from unified_trainer_lightning.experiments.fold_run import FoldRun
from unified_trainer_lightning.experiments.folder import MARKDOWN
from unified_trainer_lightning.experiments.leaks import telltale_features
from unified_trainer_lightning.experiments.model_config import ModelDL
from unified_trainer_lightning.experiments.plots import draw_plots
from unified_trainer_lightning.experiments.predictions import (
    PREDICTIONS,
    held_out_columns,
    read_predictions,
    with_columns,
)
from unified_trainer_lightning.experiments.results import Finished, results_of, without_probabilities
from unified_trainer_lightning.experiments.stored import write_record
from unified_trainer_lightning.experiments.study import Study
from unified_trainer_lightning.experiments.tables import as_html, as_markdown, as_plain_text

_UNLIMITED = 1 << 20


@dataclass(frozen=True, repr=False)
class ExperimentResult:
    """The results of an experiment. `print` and a notebook show the tables of the test split."""

    rows: list[dict[str, Any]]
    """Those of `results.json`."""
    output_dir: Path | None
    """None after a `fast_dev_run`, which keeps nothing."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the scores has to know, such as a feature that gives the target away."""
    _predictions: Callable[[], pd.DataFrame] = field(default=pd.DataFrame, compare=False)

    @cached_property
    def results(self) -> pd.DataFrame:
        """Return a frame with a row for each model, split, regime and metric. What is null is NaN."""
        lines = []
        for row in self.rows:
            line = {
                name: row[name] for name in ("model", "split", "regime", "metric", "mean", "stderr", "folds")
            }
            line |= {f"fold_{fold}": value for fold, value in enumerate(row["values"])}
            if lead := row.get("difference"):
                line |= {"difference": lead["mean"], "low": lead["low"], "high": lead["high"]}
            lines.append(line)
        frame = pd.DataFrame(lines)
        return frame.astype(dict.fromkeys(frame.columns[4:].drop("folds"), float))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """Return a frame of the validation and test predictions of every model, fold and seed."""
        return self._predictions()

    def __repr__(self) -> str:
        return as_plain_text(self.rows, self.notes, shutil.get_terminal_size((_UNLIMITED, 0)).columns)

    def _repr_html_(self) -> str:
        return as_html(self.rows, self.notes)


def report(
    config: ExperimentConfig, study: Study, units: Sequence[FoldRun], folds: int, root: Path
) -> ExperimentResult:
    """Write the tables and the plots of all that is finished, whichever process did it."""
    seeds: dict[tuple[str, int], list[FoldRun]] = defaultdict(list)
    for unit in units:
        seeds[unit.name, unit.split.index].append(unit)
    finished: dict[str, dict[int, Any]] = {model.label: {} for model in config.models}
    curves: dict[str, list[Path]] = {model.label: [] for model in config.models if isinstance(model, ModelDL)}
    for (name, fold), own in seeds.items():
        if all(unit.is_done() for unit in own):
            finished[name][fold] = [
                read_predictions(unit.folder / PREDICTIONS, study.classes) for unit in own
            ]
            curves.get(name, []).append(own[0].folder / own[0].result()["chosen"])
    mode, groups, metrics = config.trainer.run_mode, study.table[config.data.groups], units[0].own_metrics
    predictions = partial(_predictions, finished, config.seeds, study, [config.data.id, *config.data.groups])
    if mode == RunModes.FAST_DEV_RUN:
        only = {name: {0: next(iter(by_fold.values()))} for name, by_fold in finished.items()}
        rows = results_of(only, 1, groups, None, metrics)
        return ExperimentResult(rows, root, list(_notes(study, units, only)), predictions)
    rows = results_of(finished, folds, groups, None if mode == RunModes.DEBUG else config.baseline, metrics)
    notes = list(_notes(study, units, finished))
    lines = ",\n".join(json.dumps(row, allow_nan=False) for row in rows)
    write_atomically(root / RESULTS, f"[\n{lines}\n]\n")
    notes += draw_plots(root, finished, study.classes, curves)
    write_atomically(root / MARKDOWN, as_markdown(rows, notes))
    write_record(root / NOTES, {"notes": notes})
    return ExperimentResult(rows, root, notes, predictions)


def _notes(study: Study, units: Sequence[FoldRun], finished: Finished) -> Iterator[str]:
    yield from telltale_features(study)
    if study.ids:
        yield f"Left out as ids or row numbers: {listed(study.ids, 50)}. To use one, name it in `data.types`."
    for model in without_probabilities(finished):
        yield f"`{model}` gives no probabilities, so the metrics that need them are n/a."
    run = {fold for by_fold in finished.values() for fold in by_fold}
    for model, by_fold in finished.items():
        if missing := sorted(run - set(by_fold)):
            yield (
                f"`{model}` lacks the folds {', '.join(map(str, missing))}, so it has no mean to set "
                "beside the others'. Run those folds too."
            )
    if stale := dict.fromkeys(unit.name for unit in units if unit.key != unit.current_key):
        yield (
            f"{listed(stale)}: these saved models were trained with other code, yours or an earlier "
            "unified-trainer's. For current scores, run the experiment without `run_mode: test`."
        )


def _predictions(
    finished: Finished, seeds: Sequence[int], study: Study, shown: Sequence[str | None]
) -> pd.DataFrame:
    frames = []
    for model, by_fold in finished.items():
        for fold, by_seed in by_fold.items():
            for seed, splits in zip(seeds, by_seed, strict=True):
                for split in ("val", "test"):
                    own = {"model": model} | held_out_columns(splits[split], study.classes, split, fold, seed)
                    frames.append(with_columns(own, study.table.loc[splits[split].rows], shown))
    return pd.concat(frames, ignore_index=True)
