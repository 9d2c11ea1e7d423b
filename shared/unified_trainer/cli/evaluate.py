"""The `eval` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from unified_trainer.cli.options import Backend, Base, Ema, Model, TrustCode
from unified_trainer.config.overrides import unescape_newlines
from unified_trainer.jobs.evaluate import evaluate
from unified_trainer.loggers.base import finite_or_null
from unified_trainer.model_io.loading import LoadOptions
from unified_trainer.utils.terminal import show


def eval_command(
    model: Model,
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="The text or records to score. Your own model has its validation data."),
    ] = None,
    seq_len: Annotated[
        int | None,
        Option(
            min=1, help="Tokens in a window. By default 1024, or what the examples need, within the context."
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Windows at a time. By default, as trained.")
    ] = None,
    encoding: Annotated[str | None, Option(help="Like data.encoding. By default, as trained.")] = None,
    content_field: Annotated[
        str | None, Option(help="Like data.content_field. By default, as trained.")
    ] = None,
    prompt_field: Annotated[str | None, Option(help="Like data.prompt_field.")] = None,
    response_field: Annotated[str | None, Option(help="Like data.response_field.")] = None,
    prompt_template: Annotated[str | None, Option(help="Like data.prompt_template.")] = None,
    response_template: Annotated[str | None, Option(help="Like data.response_template.")] = None,
    drop: Annotated[str | None, Option(help="Like data.drop. By default, as trained.")] = None,
    backend: Backend = "auto",
    ema: Ema = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    base: Base = None,
    trust_code: TrustCode = False,
) -> None:
    """Print a model's loss, perplexity and bits per byte on a text, or your own model's metrics."""
    fields = {"content_field": content_field, "prompt_field": prompt_field, "response_field": response_field}
    fields |= {"prompt_template": prompt_template, "response_template": response_template, "drop": drop}
    fields |= {name: unescape_newlines(text) for name, text in fields.items() if text and "template" in name}
    given = {name: value for name, value in fields.items() if value is not None}
    options = LoadOptions(base=base, trust_code=trust_code)
    scores = evaluate(model, data, seq_len, batch_size, encoding, backend, ema, options, given)
    if as_json:
        show(json.dumps(finite_or_null(scores)))
        return
    for name, value in scores.items():
        show(f"{name:<14} {value}" if isinstance(value, int) else f"{name:<14} {value:.6f}")
