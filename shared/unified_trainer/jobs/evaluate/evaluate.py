"""`eval`: scores a saved model by its loss, by a metric of its answers, or on tasks of the harness."""

import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from unified_trainer.config.record_fields import RecordFields
from unified_trainer.config.tasks import TaskConfig
from unified_trainer.engine.decoder import Decoder
from unified_trainer.evaluation.harness import HARNESS, HarnessOptions
from unified_trainer.evaluation.metrics import MetricFunction
from unified_trainer.generation.batching import BATCH_SIZE
from unified_trainer.jobs.evaluate.loss import evaluate_loss
from unified_trainer.jobs.evaluate.prediction_file import prediction_file
from unified_trainer.jobs.evaluate.task import open_task, score_task, task_config
from unified_trainer.jobs.model_loading import load_engine, open_for_command
from unified_trainer.jobs.prompting import prompter_of
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.schema.checking import check_path, check_value
from unified_trainer.schema.types import Names, StrictCount, StrictNonNegativeInt
from unified_trainer.utils.console import shows_progress
from unified_trainer.utils.errors import InputError, option_name

PathLike = str | os.PathLike[str]

_LOSS, _METRIC, _HARNESS = "the loss", "`--metric`", "`--tasks`"
_FOR_ANSWERS = ("limit", "chat", "system", "output")
_OPTIONS = {
    _LOSS: {"data", "seq_len", "encoding", "drop", *RecordFields._fields},
    _METRIC: {"data", "seed", *_FOR_ANSWERS, *TaskConfig.model_fields},
    _HARNESS: {"tasks", "include_path", "num_fewshot", *_FOR_ANSWERS},
}
"""The options of each kind of evaluation, beside those that all have."""


def evaluate(
    model: PathLike,
    data: Any = None,
    *,
    metric: str | MetricFunction | None = None,
    tasks: str | Sequence[str] | None = None,
    prompt_field: str | None = None,
    response_field: str | None = None,
    prompt_template: str | None = None,
    response_template: str | None = None,
    encoding: str | None = None,
    content_field: str | None = None,
    drop: str | Sequence[str] | None = None,
    seq_len: int | None = None,
    max_tokens: int | None = None,
    stop: str | Sequence[str] | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    choices_field: str | None = None,
    answer_format: str | None = None,
    choice_delimiter: str | None = None,
    include_path: PathLike | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    chat: bool | None = None,
    system: str | None = None,
    output: PathLike | None = None,
    batch_size: int | None = None,
    precision: str = "fp32",
    backend: str = "auto",
    ema: bool = False,
    base: PathLike | None = None,
    trust_code: bool = False,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Score a model, and return what `eval --json` prints. The keywords are that command's options.

    `data` is a path, a list of records, a `datasets.Dataset` or a pandas frame. Alone, it gives the loss.
    With `metric`, a name or a function, the model answers each record. `tasks` names tasks of
    lm-evaluation-harness. A score that is not finite stays so, where JSON has null.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    kind = _HARNESS if tasks is not None else _LOSS if metric is None else _METRIC
    _check_options(kind, given)
    path, progress = check_path("model", model), shows_progress(progress)
    if isinstance(data, str | os.PathLike):
        data = check_path("data", data)
    elif data is not None and encoding:
        raise InputError("`encoding` is for files, but the data is in memory. Leave it out.")
    options = LoadOptions(base=None if base is None else check_path("base", base), trust_code=trust_code)
    if kind == _LOSS:
        fields = {name: given[name] for name in (*RecordFields._fields, "drop") if name in given}
        return evaluate_loss(
            path, data, seq_len, batch_size, encoding, backend, ema, options, fields, precision, progress
        )

    settings = {name: given[name] for name in TaskConfig.model_fields.keys() & given.keys() - {"metric"}}
    config = None if metric is None else task_config(data, metric, settings)
    if seed is not None and not temperature:
        raise InputError("`--seed` has no effect without `--temperature`. Give that, or leave it out.")
    with prediction_file(None if output is None else check_path("output", output)) as write:
        saved = open_for_command(path, options)
        engine = cache(partial(load_engine, saved, backend, ema=ema, precision=precision))

        def new_decoder(rows: int) -> Decoder:
            return engine().decoder(rows)

        if config and metric:
            task = open_task(config, data, metric, saved, prompter_of(saved, chat, system))
            predictions = task.predict(engine().decoder, batch_size or BATCH_SIZE, seed=seed or 0)
            return score_task(task, predictions, write, progress=progress)
        harness = HarnessOptions(
            check_value("--tasks", tasks, Names),
            None if include_path is None else check_path("include_path", include_path),
            limit,
            num_fewshot,
            batch_size or BATCH_SIZE,
            trust_code,
            progress,
            keeps_predictions=output is not None,
        )
        prompter = prompter_of(saved, system is not None if chat is None else chat, system)
        result = HARNESS.load("`--tasks`").run_tasks(prompter, new_decoder, harness)
        for row in result.predictions:
            write(row)
        return result.scores


def _check_options(kind: str, given: Mapping[str, Any]) -> None:
    """Refuse an option that this kind of evaluation would pass over, and a count that is none."""
    for name, value in given.items():
        if (kinds := [other for other in _OPTIONS if name in _OPTIONS[other]]) and kind not in kinds:
            option = "--no-chat" if name == "chat" and not value else option_name(name)
            if kind == _LOSS:
                raise InputError(f"`{option}` has no effect without {' or '.join(kinds)}. Add that.")
            raise InputError(f"`{option}` has no effect with {kind}. Leave out one of them.")
        if name in ("batch_size", "seq_len", "limit"):
            check_value(option_name(name), value, StrictCount)
        elif name in ("seed", "num_fewshot"):
            check_value(option_name(name), value, StrictNonNegativeInt)
