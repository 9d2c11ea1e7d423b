"""The commands `init` and `schema`, which help to write a config."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from unified_trainer.config.json_schema import json_schema
from unified_trainer.jobs.init import KINDS, write_template
from unified_trainer.utils.terminal import show


def init_command(
    kind: Annotated[
        str,
        Argument(metavar="[KIND]", help=f"One of {', '.join(KINDS)}.", autocompletion=lambda: list(KINDS)),
    ] = "pretrain",
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="By default, KIND.yaml.")] = None,
) -> None:
    """Write a commented config to start from."""
    file = file or Path(f"{kind}.yaml")
    write_template(kind, file)
    then = shlex.join(["unified-trainer", "experiment" if kind == "experiment" else "train", str(file)])
    show(f"Wrote {file}. Name your data in it, then run `{then}`.")


def schema_command() -> None:
    """Print the JSON Schema of a run's config, for editors."""
    show(json_schema(), end="")
