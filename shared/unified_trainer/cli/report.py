from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unified_trainer.parts import load_part
from unified_trainer.terminal import show


def command(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders of runs or experiments.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one HTML page with the curves, configs and results of runs."""
    load_part("report", "report", "`report`").write_report(runs, output)
    show(f"Wrote {output}.")
