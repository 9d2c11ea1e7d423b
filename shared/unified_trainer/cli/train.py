"""The commands `train` and `demo`, and `init` and `schema`, which help to write a config."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unified_trainer.cli.generate import print_sample
from unified_trainer.cli.options import Config, Overrides, TrustObjective
from unified_trainer.config.reference import json_schema
from unified_trainer.config.schema import RunConfig
from unified_trainer.distributed.world import RankInfo, launched_rank
from unified_trainer.generation.sampling import Sampler
from unified_trainer.jobs.generate import Generation, SampleSettings
from unified_trainer.jobs.quick_start import KINDS, PROMPT, prepare_demo, write_template
from unified_trainer.jobs.resolve.config import load_config
from unified_trainer.jobs.train.dry_run import dry_run
from unified_trainer.jobs.train.train import TrainResult, train
from unified_trainer.jobs.train.trust import check_trusted
from unified_trainer.utils.terminal import show


def train_command(
    config: Config,
    overrides: Overrides = None,
    stop_at: Annotated[
        int | None, Option(metavar="STEP", help="Save and exit at this step, without changing the schedule.")
    ] = None,
    is_dry_run: Annotated[
        bool, Option("--dry-run", help="Print the run's sizes and its resolved config, and do not train.")
    ] = False,
    trust_code: TrustObjective = False,
) -> None:
    """Start a run, or continue it on any backend."""
    run = load_config(config, *overrides or ())
    if is_dry_run:
        check_trusted(run, trust_code)
        show(dry_run(run, stop_at), end="")
        return
    result = train(run, stop_at=stop_at, trust_code=trust_code)
    if run.parallel.devices == 1 or (launched_rank() or RankInfo()).rank == 0:
        show(summary(result, run))


def summary(result: TrainResult, config: RunConfig) -> str:
    status = "Finished" if result.finished else "Paused"
    if result.stopped_early:
        status = "Ran out of patience"
    metric = config.deciding_metric
    best = f" Best {metric}: {result.best_metric:.4f} at step {result.best_step}." if result.best_step else ""
    return f"{status} at step {result.step}.{best} Model: {result.checkpoint}"


def demo_command(overrides: Overrides = None) -> None:
    """Train a small model on Python's reference manual, and print a sample."""
    config = prepare_demo(overrides or [])
    result = train(config)
    show(summary(result, config))
    settings = SampleSettings(max_tokens=300, sampler=Sampler(0.7), seed=config.seed)
    print_sample(*Generation(result.checkpoint, settings, config.backend).stream(PROMPT))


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
