import json
from pathlib import Path
from typing import Annotated

from typer import Option

from unified_trainer.cli.options import Backend, Ema, Model
from unified_trainer.jobs.inference import evaluate
from unified_trainer.loggers.base import finite_or_null


def command(
    model: Model,
    data: Annotated[Path, Option(metavar="FILE", help="The text file to score.")],
    seq_len: Annotated[int | None, Option(min=1, help="Tokens in a window. By default, as trained.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Windows at a time. By default, as trained.")
    ] = None,
    encoding: Annotated[str | None, Option(help="Like data.encoding. By default, as trained.")] = None,
    backend: Backend = "auto",
    ema: Ema = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print a model's loss, perplexity and bits per byte on a text."""
    score = evaluate(
        model, data, seq_len=seq_len, batch_size=batch_size, encoding=encoding, backend=backend, ema=ema
    )
    if as_json:
        print(json.dumps(finite_or_null({**score.metrics(), "tokens": score.tokens})))
        return
    for name, value in score.metrics().items():
        print(f"{name:<14} {value:.6f}")
    print(f"{'tokens':<14} {score.tokens}")
