"""The commands whose work a plugin does: `experiment`, `predict` and `report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Protocol

from typer import Argument, Option

from unified_trainer.cli.options import Config, Overrides, TrustCode
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.errors import check_choice
from unified_trainer.utils.terminal import show


class Result(Protocol):
    @property
    def output_dir(self) -> Path | None: ...


class ExperimentPlugin(Protocol):
    def run_experiment(self, config: Path, *overrides: str) -> Result: ...


EXPERIMENTS = Plugin[ExperimentPlugin]("experiment", extra="lightning")


def experiment_command(config: Config, overrides: Overrides = None) -> None:
    """Compare neural and classical models on a table, by cross-validation."""
    result = EXPERIMENTS.load("`experiment`").run_experiment(config, *overrides or ())
    show(result)
    if result.output_dir:
        show(f"\nPredictions, plots and all tables are in {result.output_dir}.")


class PredictPlugin(Protocol):
    def predict(
        self,
        run: Path,
        data: Path,
        *,
        model: str | None,
        fold: int | None,
        output: Path | None,
        trust_code: bool,
        decimal: str | None,
        day_first: bool | None,
        encoding: str | None,
        sheet: str | None,
    ) -> object: ...


PREDICTIONS = Plugin[PredictPlugin]("predict", extra="lightning")


def predict_command(
    run: Annotated[Path, Argument(metavar="RUN", help="The `output_dir` of an experiment.")],
    data: Annotated[Path, Option(metavar="FILE", help="A table with the experiment's features.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The CSV file to write.")],
    model: Annotated[str | None, Option(metavar="NAME", help="Needed if there are several.")] = None,
    fold: Annotated[int | None, Option(help="Use this fold's model, not the mean of all.")] = None,
    trust_code: TrustCode = False,
    decimal: Annotated[str | None, Option(help="`.` or `,`, if not as in training.")] = None,
    day_first: Annotated[str | None, Option(metavar="true|false", help="If not as in training.")] = None,
    encoding: Annotated[str | None, Option(help="If not as in training.")] = None,
    sheet: Annotated[str | None, Option(help="Of a workbook, if not as in training.")] = None,
) -> None:
    """Score new rows with an experiment's saved models. They are read as its own table was."""
    if day_first is not None:
        check_choice("`--day-first`", day_first, ("true", "false"))
    PREDICTIONS.load("`predict`").predict(
        run,
        data,
        model=model,
        fold=fold,
        output=output,
        trust_code=trust_code,
        decimal=decimal,
        day_first=None if day_first is None else day_first == "true",
        encoding=encoding,
        sheet=sheet,
    )
    show(f"Wrote {output}.")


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
