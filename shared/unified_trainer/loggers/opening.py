"""Opens the loggers that a config asks for."""

from collections.abc import Iterator
from importlib.util import find_spec

from unified_trainer.config.schema import RunConfig
from unified_trainer.errors import InputError, install_command
from unified_trainer.loggers.base import Logger
from unified_trainer.loggers.dashboards import TensorBoardLogger, WandbLogger
from unified_trainer.loggers.files import CsvLogger, JsonLinesLogger


def check_loggers(config: RunConfig) -> None:
    for name in config.loggers:
        if name != "csv" and find_spec(name) is None:
            raise InputError(f"`loggers` names {name}, which is not installed. Run {install_command(name)}.")


def open_loggers(config: RunConfig, step: int) -> Iterator[Logger]:
    """Loggers that go on after `step`. They open one by one, so the caller can close those it got."""
    yield JsonLinesLogger(config.output_dir, step)
    if "csv" in config.loggers:
        yield CsvLogger(config.output_dir)
    if "tensorboard" in config.loggers:
        yield TensorBoardLogger(config.output_dir / "tensorboard", step)
    if "wandb" in config.loggers:
        # Each process is one W&B run, in a group named after the folder: W&B cannot take rows back.
        name = config.output_dir.resolve().name
        yield WandbLogger(
            config.wandb.mode,
            project=config.wandb.project,
            entity=config.wandb.entity,
            dir=config.output_dir,
            group=name,
            name=f"{name}-{config.backend}-from-{step}",
            config=config.model_dump(mode="json"),
        )
