"""Scores new rows with an experiment's saved models."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unified_trainer.schema.types import as_user_path
from unified_trainer.utils.errors import InputError, check_choice, quoted, write_failure
from unified_trainer.utils.user_code import import_module
from unified_trainer_lightning.experiments import features, log
from unified_trainer_lightning.experiments.fold_run import fitting_module
from unified_trainer_lightning.experiments.predictions import join_table_columns, score_columns, write_csv
from unified_trainer_lightning.experiments.reading import read_new_rows
from unified_trainer_lightning.experiments.stored import EXPERIMENT, FOLDS, TRIAL, finished_runs, read_record
from unified_trainer_lightning.experiments.trial import Predictor, Subset

PathLike = str | os.PathLike[str]

_HEADER = b"row,prediction,prediction_prob"
"""The start of a file that `predict` wrote."""


def predict(
    run: PathLike,
    data: PathLike | pd.DataFrame,
    *,
    model: str | None = None,
    fold: int | None = None,
    output: PathLike | None = None,
    trust_code: bool = False,
    decimal: str | None = None,
    day_first: bool | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Score a file or a frame by the mean of the folds' and seeds' models, each with its own preprocessing.

    The result has the index of a given frame, and `output` gets it as a CSV. Code that the run names is
    imported only with `trust_code`. `data` is read as the experiment's table was, unless the last four
    arguments say otherwise.
    """
    run = Path(run)
    source = Path(data) if isinstance(data, str | os.PathLike) else data
    if not (record := read_record(run / EXPERIMENT)):
        raise InputError(f"{run} holds no {EXPERIMENT}. Name the `output_dir` of an experiment.")
    classes, config = record["classes"], record["config"]["data"]
    if output is not None:
        _check_output(Path(output), source, config["path"])
    if decimal is not None:
        check_choice("`--decimal`", decimal, ".,")
    folders = _model_folders(run, record["models"], model, fold)
    options = {"decimal": decimal, "day_first": day_first, "encoding": encoding, "sheet": sheet}
    frame = read_new_rows(record, source, options)
    total: Any = None
    targets = np.zeros(len(frame), np.int64 if classes else float)
    preprocessing = []
    for folder in folders:
        predictor = _load_predictor(folder, len(classes), trust_code=trust_code)
        fitted = features.load_features(folder)
        preprocessing.append(fitted)
        scores = predictor(Subset(features.transform_features(frame, fitted), targets, frame))
        total = scores if total is None else total + scores
    _warn_of_new_values(frame, preprocessing)
    shown = [name for name in (config["id"], *config["groups"]) if name in frame]
    predictions = join_table_columns(score_columns(total / len(folders), classes), frame, shown)
    if output is not None:
        try:
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            write_csv(Path(output), predictions)
        except OSError as error:
            raise write_failure(Path(output), error) from error
    log.info("Scored %s rows with %d saved models.", f"{len(frame):,}", len(folders))
    return predictions.set_axis(source.index) if isinstance(source, pd.DataFrame) else predictions


def _check_output(output: Path, data: Path | pd.DataFrame, trained_on: str | None) -> None:
    """Refuse a path among an experiment's own files, and any file that `predict` did not write."""
    if output.suffix.lower() != ".csv" or (isinstance(data, Path) and output.resolve() == data.resolve()):
        raise InputError(f"The output is {output}. Name a .csv file, and another than the data.")
    if trained_on and output.resolve() == as_user_path(Path(trained_on)).resolve():
        raise InputError(f"The output {output} is the table that the models were trained on. Name another.")
    for root in output.resolve().parents:
        first = output.resolve().relative_to(root).parts[0]
        if (first == FOLDS or first.startswith("fold_index=")) and (root / EXPERIMENT).exists():
            problem = f"The output {output} lies among the files of the experiment {root}"
            raise InputError(f"{problem}. Name another.")
    try:
        with output.open("rb") as file:
            start = file.read(len(_HEADER))
    except FileNotFoundError:
        return
    except OSError as error:
        raise write_failure(output, error) from error
    if start not in (b"", _HEADER):
        fix = "Name another, or remove it."
        raise InputError(f"The output {output} exists, and `predict` did not write it. {fix}")


def _load_predictor(folder: Path, classes: int, *, trust_code: bool) -> Predictor:
    if not (trial := read_record(folder / TRIAL)):
        raise InputError(f"{folder} is missing. Name the experiment that trained the models.")
    if trust_code and not trial["is_neural"]:
        # As in `experiment`, the modules that the config names may lie in the working folder.
        for path in (trial["model"]["type"], *(path for _, path in trial["model"]["pipeline"])):
            if "." in path:
                import_module(path.rpartition(".")[0], "type")
    return fitting_module(trial["is_neural"]).load(folder, trial, classes, trust_code=trust_code)


def _warn_of_new_values(frame: pd.DataFrame, preprocessing: Sequence[features.Fitted]) -> None:
    learnt: dict[str, set[str]] = defaultdict(set)
    is_far: dict[str, Any] = defaultdict(bool)
    for fitted in preprocessing:
        for name, categories in fitted["categories"].items():
            learnt[name].update(categories)
        for name, rows in features.beyond_bounds(frame, fitted).items():
            is_far[name] |= rows
    for name, categories in learnt.items():
        new = frame[name][~frame[name].isin([*categories, ""])]
        if len(new):
            problem = f"In {len(new):,} of {len(frame):,} rows, `{name}` has a value that no model has learnt"
            log.warning("%s, and is ignored: %s.", problem, quoted(new.unique(), 5))
    for name, rows in is_far.items():
        if rows.any():
            problem = f"In {rows.sum():,} of {len(frame):,} rows, `{name}` lies far outside the training rows"
            log.warning("%s, and counts as the nearest value within bounds. Check its unit.", problem)


def _model_folders(run: Path, keys: dict[str, list[str]], model: str | None, fold: int | None) -> list[Path]:
    """Return the folders of a model's final fits, in one fold or in all."""
    if model is None and len(keys) > 1:
        raise InputError(f"{run} has several models. Give `--model`, with one of {quoted(keys)}.")
    model = model or next(iter(keys))
    check_choice("model", model, keys)
    results = finished_runs(run, keys, f"{'*' if fold is None else fold}/{model}")
    if not results:
        where = "" if fold is None else f" for fold {fold}"
        raise InputError(f"{run} has no finished `{model}`{where}. Check `--fold`, or finish the experiment.")
    if fold is None and len(results) < len(keys[model]):
        log.warning("Only %d of the %d fits of `%s` are finished.", len(results), len(keys[model]), model)
    return [folder / Path(result["final"]).name for folder, result in results.items()]
