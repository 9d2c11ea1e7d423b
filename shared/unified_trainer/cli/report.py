"""The command `report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Protocol

from typer import Argument, Option

from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.terminal import show


class ReportPlugin(Protocol):
    def write_report(self, folders: Sequence[Path], output: Path) -> None: ...


REPORTS = Plugin[ReportPlugin]("report", extra="report")
_PAGE = Path("report.html")


def report_command(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders of runs or experiments.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = _PAGE,
) -> None:
    """Write one HTML page with the curves, configs and results of runs."""
    REPORTS.load("`report`").write_report(runs, output)
    show(f"Wrote {output}.")
