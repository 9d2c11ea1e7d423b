from typing import Annotated

from typer import Option

from unified_trainer.cli.options import Config, Overrides
from unified_trainer.config.files import load_config
from unified_trainer.jobs.train import TrainResult, train


def command(
    config: Config,
    overrides: Overrides = None,
    stop_at: Annotated[
        int | None, Option(metavar="STEP", help="Save and exit at this step, without changing the schedule.")
    ] = None,
) -> None:
    """Start a run, or continue it on any backend."""
    print(summary(train(load_config(config, *overrides or ()), stop_at=stop_at)))


def summary(result: TrainResult) -> str:
    outcome = "Ran out of patience" if result.stopped_early else "Finished" if result.finished else "Paused"
    best = (
        f" Best evaluation: {result.best_metric:.4f} at step {result.best_step}." if result.best_step else ""
    )
    return f"{outcome} at step {result.step}.{best} Model: {result.checkpoint}"
