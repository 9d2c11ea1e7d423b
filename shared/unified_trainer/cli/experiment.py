from unified_trainer.cli.options import Config, Overrides
from unified_trainer.parts import load_part
from unified_trainer.terminal import show


def command(config: Config, overrides: Overrides = None) -> None:
    """Compare neural and classical models on a table, by cross-validation."""
    result = load_part("experiment", "lightning", "`experiment`").run_experiment(config, *overrides or ())
    show(result)
    if result.output_dir:
        show(f"\nPredictions, plots and all tables are in {result.output_dir}.")
