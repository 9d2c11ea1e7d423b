"""The `eval` command."""

import json
import math
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from unified_trainer.cli.options import Backend, Base, Ema, Model
from unified_trainer.config.overrides import unescape_newlines
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.loggers.base import finite_or_null
from unified_trainer.utils.terminal import escape_unprintable, show


def eval_command(
    model: Model,
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="The text or records to score. Your own model has its validation data."),
    ] = None,
    metric: Annotated[
        str | None,
        Option(help="Answer each record, and score by exact_match, last_number, choice or module:function."),
    ] = None,
    tasks: Annotated[
        str | None, Option(metavar="A,B", help="Run these tasks of lm-evaluation-harness.")
    ] = None,
    prompt_field: Annotated[str | None, Option(help="Like data.prompt_field.")] = None,
    response_field: Annotated[str | None, Option(help="Like data.response_field: the right answer.")] = None,
    prompt_template: Annotated[str | None, Option(help="Like data.prompt_template.")] = None,
    response_template: Annotated[str | None, Option(help="Like data.response_template.")] = None,
    encoding: Annotated[str | None, Option(help="Like data.encoding. By default, as trained.")] = None,
    content_field: Annotated[
        str | None, Option(help="For the loss, like data.content_field. By default, as trained.")
    ] = None,
    drop: Annotated[str | None, Option(help="For the loss, like data.drop. By default, as trained.")] = None,
    seq_len: Annotated[
        int | None,
        Option(min=1, help="For the loss, the tokens in a window. By default 1024, or what examples need."),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in an answer. By default 256.")
    ] = None,
    stop: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="End an answer at this text. It may be given several times."),
    ] = None,
    temperature: Annotated[
        float | None, Option(help="Sample the answers. By default, each token is the likeliest.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="The seed for --temperature. By default 0.")] = None,
    choices_field: Annotated[
        str | None, Option(help="For choice, the field with the choices. By default, choices.")
    ] = None,
    answer_format: Annotated[
        str | None, Option(help="For choice, how the right one is named: text, index or letter.")
    ] = None,
    choice_delimiter: Annotated[
        str | None,
        Option(help="For choice, what follows the prompt. By default a space, where one is needed."),
    ] = None,
    include_path: Annotated[
        Path | None, Option(metavar="DIR", help="For --tasks, a folder with tasks of your own.")
    ] = None,
    num_fewshot: Annotated[
        int | None, Option(min=0, help="For --tasks, the examples in each prompt. By default, the task's.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Answer only the first so many records.")] = None,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--no-chat", help="Apply the chat template. By default as trained, but not for --tasks."
        ),
    ] = None,
    system: Annotated[
        str | None, Option(help="A system message. By default, the one that all training examples had.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write each prediction to a new .jsonl or .csv file.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Rows at a time. By default 16, and for the loss as trained.")
    ] = None,
    precision: Annotated[str, Option(help="Compute in fp32, bf16 or fp16.")] = "fp32",
    backend: Backend = "auto",
    ema: Ema = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    base: Base = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the code that the model names, and tasks marked as unsafe.")
    ] = False,
) -> None:
    """Print a model's loss on a text, the score of its answers, or its scores on standard tasks."""
    options: dict[str, Any] = dict(locals())
    del options["as_json"]
    for name in ("prompt_template", "response_template", "choice_delimiter"):
        options[name] = options[name] and unescape_newlines(options[name])
    options["stop"] = list(map(unescape_newlines, stop)) if stop else None
    with redirect_stdout(sys.stderr):  # A user's metric may print.
        scores = evaluate(**options, progress=True)
    if as_json:
        by_task = {name: finite_or_null(own) for name, own in scores.items() if isinstance(own, dict)}
        show(json.dumps(by_task or finite_or_null(scores)))
    elif tasks is None:
        _show_scores(scores)
    else:
        for name, of_task in scores.items():
            show(escape_unprintable(name))
            _show_scores(of_task, indent="  ")


def _show_scores(scores: Mapping[str, Any], indent: str = "") -> None:
    width = max(14, *map(len, scores))
    for name, value in scores.items():
        number = math.nan if value is None else value
        text = f"{number:.6f}" if isinstance(number, float) else str(number)
        show(indent + escape_unprintable(f"{name:<{width}} {text}"))
