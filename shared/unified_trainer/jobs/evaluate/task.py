"""`eval --metric`: a saved model answers records, and a metric scores the answers."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unified_trainer.config.explain import explain
from unified_trainer.config.tasks import TaskConfig
from unified_trainer.data.readers.base import memory_path
from unified_trainer.data.readers.in_memory import records_in
from unified_trainer.evaluation.metrics import MetricFunction
from unified_trainer.evaluation.tasks import Prediction, Task, summarize
from unified_trainer.generation.prompts import Prompter
from unified_trainer.jobs.evaluate.prediction_file import WriteRow
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.utils.console import count_progress
from unified_trainer.utils.errors import InputError, option_name
from unified_trainer.utils.user_code import name_of

log = logging.getLogger(__name__)

_BESIDE_THE_SCORE = ("stderr", "count", "file", "line", "prompt", "reference", "prediction")
"""The other keys of the result and of a prediction."""


def _option_for(field: str) -> str:
    """Return the option that sets a field of `TaskConfig`."""
    return "--data" if field == "path" else option_name(field)


def task_config(data: Any, metric: str | MetricFunction, given: Mapping[str, Any]) -> TaskConfig:
    """Return the task that the options describe. A function stands in it by its name."""
    if data is None:
        raise InputError("`--data` is missing. Name the records to answer.")
    if callable(metric):
        metric = f"python:{name_of(metric) if name_of(metric).isidentifier() else 'score'}"
    path = data if isinstance(data, Path) else memory_path("data")
    try:
        config = TaskConfig.model_validate({"name": "task", "path": path, "metric": metric, **given})
    except ValidationError as error:
        fields = "|".join(TaskConfig.model_fields)
        message = explain(error, "The command").removeprefix("The command: ")
        raise InputError(re.sub(f"`({fields})`", lambda name: f"`{_option_for(name[1])}`", message)) from None
    if config.metric_name in _BESIDE_THE_SCORE:
        raise InputError(f"The metric is named `{config.metric_name}`, which the results use too. Rename it.")
    return config


def open_task(
    config: TaskConfig, data: Any, metric: str | MetricFunction, saved: SavedModel, prompter: Prompter
) -> Task:
    """Open a task on a file or on records in memory. Its fields and encoding default to those of the run."""
    trained = saved.run.data if saved.run else None
    if trained and trained.encoding != "raw" and "encoding" not in config.model_fields_set:
        config = config.model_copy(update={"encoding": trained.encoding})
    return Task(
        config,
        prompter,
        _option_for,
        function=metric if callable(metric) else None,
        read=None if isinstance(data, Path) else partial(records_in, data, "data"),
        keep=False,
    )


def score_task(
    task: Task, predictions: Iterable[Prediction], write: WriteRow, *, progress: bool
) -> dict[str, Any]:
    """Write each prediction, and return their score with its standard error and the count."""
    name, cut_off = task.config.metric_name, 0

    def scores() -> Iterator[float | None]:
        nonlocal cut_off
        with count_progress("records", shown=progress) as advance:
            for done, prediction in enumerate(predictions, 1):
                write(_row(prediction, name, task.config.path))
                cut_off += prediction.is_cut_off
                advance(done, task.count)
                yield prediction.score

    mean, stderr, scored = summarize(scores())
    if cut_off:
        message = (
            "%d of %d answers were cut off at %d tokens. Raise `--max-tokens`, or end them with `--stop`."
        )
        log.warning(message, cut_off, task.count, task.config.max_tokens)
    if scored < task.count:
        log.warning(
            "`%s` gave None for %d of %d records, which do not count.", name, task.count - scored, task.count
        )
    return {name: mean, "stderr": stderr, "count": scored}


def _row(prediction: Prediction, metric: str, source: Path) -> dict[str, Any]:
    question = prediction.question
    row: dict[str, Any] = {} if question.record.file == source else {"file": str(question.record.file)}
    row |= {"line": abs(question.record.line), "prompt": question.asked, "reference": question.reference}
    row |= {"prediction": prediction.text, metric: prediction.score}
    if prediction.log_probabilities is None:
        return row | {"cut_off": prediction.is_cut_off}
    return row | {"choices": question.choices, "log_probabilities": prediction.log_probabilities}
