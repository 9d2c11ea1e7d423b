"""Opens the loggers that a config or a call of `fit` asks for."""

from collections.abc import Collection, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unified_trainer.config.schema import RunConfig, WandbConfig
from unified_trainer.loggers.base import Logger
from unified_trainer.loggers.dashboards import TensorBoardLogger, WandbLogger
from unified_trainer.loggers.files import CsvLogger, JsonLinesLogger
from unified_trainer.utils.errors import InputError, install_command


def check_loggers(config: RunConfig) -> None:
    check_installed(config.loggers)


def check_installed(names: Collection[str]) -> None:
    for name in names:
        if name != "csv" and find_spec(name) is None:
            raise InputError(f"`loggers` names {name}, which is not installed. Run {install_command(name)}.")


def open_loggers(config: RunConfig, step: int) -> Iterator[Logger]:
    settings = config.model_dump(mode="json")
    return open_in_folder(config.output_dir, config.loggers, step, config.backend, config.wandb, settings)


def open_in_folder(
    folder: Path,
    names: Collection[str],
    step: int,
    backend: str,
    wandb: WandbConfig,
    settings: Mapping[str, Any],
) -> Iterator[Logger]:
    """Yield loggers that go on after `step`. They open one by one, so the caller can close those it got."""
    yield JsonLinesLogger(folder, step)
    if "csv" in names:
        yield CsvLogger(folder)
    if "tensorboard" in names:
        yield TensorBoardLogger(folder / "tensorboard", step)
    if "wandb" in names:
        # Each process is one W&B run, in a group named after the folder: W&B cannot take rows back.
        name = folder.resolve().name
        yield WandbLogger(
            wandb.mode,
            project=wandb.project,
            entity=wandb.entity,
            dir=folder,
            group=name,
            name=f"{name}-{backend}-from-{step}",
            config=settings,
        )
