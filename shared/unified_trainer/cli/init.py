import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from unified_trainer.jobs.init import KINDS, write_template
from unified_trainer.utils.terminal import show


def command(
    kind: Annotated[
        str,
        Argument(metavar="[KIND]", help=f"One of {', '.join(KINDS)}.", autocompletion=lambda: list(KINDS)),
    ] = "pretrain",
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="By default, KIND.yaml.")] = None,
) -> None:
    """Write a commented config to start from."""
    write_template(kind, file := file or Path(f"{kind}.yaml"))
    then = f"unified-trainer {'experiment' if kind == 'experiment' else 'train'} {shlex.quote(str(file))}"
    show(f"Wrote {file}. Name your data in it, then run `{then}`.")
