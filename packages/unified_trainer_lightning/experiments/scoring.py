"""Scores new rows with an experiment's saved models."""

import logging
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from unified_trainer.data.table import read_table
from unified_trainer.errors import InputError, check_choice, listed, write_failure
from unified_trainer_lightning.experiments.columns import Columns
from unified_trainer_lightning.experiments.features import features_of, saved_features
from unified_trainer_lightning.experiments.predictions import score_columns, with_columns, write_csv
from unified_trainer_lightning.experiments.stored import EXPERIMENT, RESULT, TRIAL, read_record
from unified_trainer_lightning.experiments.task import Part
from unified_trainer_lightning.experiments.units import family

log = logging.getLogger("unified_trainer.experiments")

PathLike = str | os.PathLike[str]


def predict(
    run: PathLike,
    data: PathLike,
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
    """The mean over the folds' and seeds' models, each with its own preprocessing. `output` gets a CSV.

    Code that the run names is imported only with `trust_code`. The last four say how to read `data`.
    """
    run, data = Path(run), Path(data)
    if not (record := read_record(run / EXPERIMENT)):
        raise InputError(f"{run} holds no {EXPERIMENT}. Name the `output_dir` of an experiment.")
    if output is not None and (
        Path(output).suffix.lower() != ".csv" or Path(output).resolve() == data.resolve()
    ):
        raise InputError(f"The output is {output}. Name a .csv file, and another than the data.")
    if decimal is not None:
        check_choice("`--decimal`", decimal, ".,")
    folders = _models(run, record["models"], model, fold)
    kinds, classes, config = record["features"], record["classes"], record["config"]["data"]
    shown = [name for name in (config["id"], *config["groups"]) if name]
    needed = dict.fromkeys(kinds, "the experiment")
    table = read_table(
        data, needed, optional=[*shown, *record["columns"]], encoding=encoding, sheet=sheet, option="--"
    )
    columns = Columns(table, decimal, day_first, "--")
    values = {name: np.array(one.labels, object)[one.codes] for name, one in columns.all.items()}
    values |= {name: columns.values(name, kind, is_known=True) for name, kind in kinds.items()}
    frame = pd.DataFrame({name: pd.Series(one, dtype=one.dtype) for name, one in values.items()})
    total, targets = 0.0, np.zeros(len(frame), np.int64 if classes else float)
    learnt: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        if not (trial := read_record(folder / TRIAL)):
            raise InputError(f"{folder} is missing. Name the experiment that trained the models.")
        predictor = family(is_neural=trial["is_neural"]).load(folder, trial, classes, trust_code=trust_code)
        fitted = saved_features(folder)
        total = total + predictor(Part(features_of(frame, fitted), targets, frame))
        for name, categories in fitted["categories"].items():
            learnt[name].update(categories)
    for name, categories in learnt.items():
        if len(new := frame[name][~frame[name].isin([*categories, ""])]):
            problem = f"In {len(new):,} of {len(frame):,} rows, `{name}` has a value that no model has learnt"
            log.warning("%s, and is ignored: %s.", problem, listed(new.unique(), 5))
    scores = np.asarray(total) / len(folders)
    found = with_columns(score_columns(scores, classes), frame, [name for name in shown if name in frame])
    if output is not None:
        try:
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            write_csv(Path(output), found)
        except OSError as error:
            raise write_failure(Path(output), error) from error
    log.info("Scored %s rows with %d saved models.", f"{len(frame):,}", len(folders))
    return found


def _models(run: Path, keys: dict[str, list[str]], model: str | None, fold: int | None) -> list[Path]:
    if model is None and len(keys) > 1:
        raise InputError(f"{run} has several models. Give `--model`, with one of {listed(keys)}.")
    check_choice("model", model := model or next(iter(keys)), keys)
    files = sorted(run.glob(f"fold_index={'*' if fold is None else fold}/{model}/seed=*/{RESULT}"))
    results = {file.parent: one for file in files if (one := read_record(file))["key"] in keys[model]}
    if not results:
        where = "" if fold is None else f" for fold {fold}"
        raise InputError(f"{run} has no finished `{model}`{where}. Check `--fold`, or finish the experiment.")
    if fold is None and len(results) < len(keys[model]):
        log.warning("Only %d of the %d fits of `%s` are finished.", len(results), len(keys[model]), model)
    return [folder / Path(result["final"]).name for folder, result in results.items()]
