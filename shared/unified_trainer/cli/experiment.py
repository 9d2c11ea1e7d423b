from pathlib import Path
from typing import Protocol

from unified_trainer.cli.options import Config, Overrides
from unified_trainer.plugins.optional import Plugin
from unified_trainer.utils.terminal import show


class Result(Protocol):
    @property
    def output_dir(self) -> Path | None: ...


class ExperimentPlugin(Protocol):
    def run_experiment(self, config: Path, *overrides: str) -> Result: ...


EXPERIMENTS = Plugin[ExperimentPlugin]("experiment", extra="lightning")


def command(config: Config, overrides: Overrides = None) -> None:
    """Compare neural and classical models on a table, by cross-validation."""
    result = EXPERIMENTS.load("`experiment`").run_experiment(config, *overrides or ())
    show(result)
    if result.output_dir:
        show(f"\nPredictions, plots and all tables are in {result.output_dir}.")
