from typing import Annotated

from typer import Option

from unified_trainer.cli.options import Config, Overrides
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.world import RankInfo, launched_rank
from unified_trainer.jobs.dry_run import dry_run
from unified_trainer.jobs.resolve import load_config
from unified_trainer.jobs.train import TrainResult, train
from unified_trainer.utils.terminal import show


def command(
    config: Config,
    overrides: Overrides = None,
    stop_at: Annotated[
        int | None, Option(metavar="STEP", help="Save and exit at this step, without changing the schedule.")
    ] = None,
    only_show: Annotated[
        bool, Option("--dry-run", help="Print the run's sizes and its resolved config, and do not train.")
    ] = False,
) -> None:
    """Start a run, or continue it on any backend."""
    run = load_config(config, *overrides or ())
    if only_show:
        show(dry_run(run, stop_at), end="")
        return
    result = train(run, stop_at=stop_at)
    if run.parallel.devices == 1 or (launched_rank() or RankInfo()).rank == 0:
        show(summary(result, run))


def summary(result: TrainResult, config: RunConfig) -> str:
    outcome = "Ran out of patience" if result.stopped_early else "Finished" if result.finished else "Paused"
    metric = config.evaluation.metric_for_best_model
    best = f" Best {metric}: {result.best_metric:.4f} at step {result.best_step}." if result.best_step else ""
    return f"{outcome} at step {result.step}.{best} Model: {result.checkpoint}"
