"""Opens the loggers of a run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unified_trainer.config.schema import WandbConfig
from unified_trainer.loggers.base import Logger, scalars
from unified_trainer.loggers.dashboards import Naming, TensorBoardLogger, WandbLogger
from unified_trainer.loggers.files import (
    CSV_COLUMNS,
    SAMPLES,
    CsvLogger,
    JsonLinesLogger,
    SamplesLogger,
    has_rows,
)
from unified_trainer.loggers.progress import ProgressLogger
from unified_trainer.utils.errors import InputError, install_command


def check_installed(names: Collection[str]) -> None:
    for name in names:
        if name != "csv" and find_spec(name) is None:
            raise InputError(f"`loggers` names {name}, which is not installed. Run {install_command(name)}.")


@contextmanager
def open_loggers(
    folder: Path | None,
    step: int,
    names: Collection[str] = (),
    *,
    wandb: Mapping[str, Any] = {},
    progress: tuple[int | None, str] | None = None,
    naming: Naming = scalars,
    csv_columns: Sequence[str] = CSV_COLUMNS,
    constants: Mapping[str, str] = {},
    has_samples: bool = False,
) -> Iterator[list[Logger]]:
    """Yield loggers that go on after `step`: `metrics.jsonl` and the named ones, if there is a folder.

    `progress` has the last step and the unit of a progress bar. `constants` end each row of `metrics.jsonl`.
    """
    with ExitStack() as stack:
        loggers: list[Logger] = []

        def add(logger: Logger) -> None:
            loggers.append(stack.enter_context(closing(logger)))

        if folder:
            add(JsonLinesLogger(folder, step, constants))
            if has_samples or has_rows(folder, SAMPLES):  # Those of lost steps go in any case.
                add(SamplesLogger(folder, step))
            if "csv" in names:
                add(CsvLogger(folder, csv_columns))
            if "tensorboard" in names:
                add(TensorBoardLogger(folder / "tensorboard", step, naming))
            if "wandb" in names:
                add(WandbLogger(naming=naming, dir=folder, **wandb))
        if progress:
            add(ProgressLogger(step, *progress))
        yield loggers


def wandb_run(folder: Path, step: int, backend: str, wandb: WandbConfig, config: Any) -> dict[str, Any]:
    """Return W&B's settings. It cannot take rows back, so each process is a run in the folder's group."""
    group = folder.resolve().name
    settings = {"mode": wandb.mode, "project": wandb.project, "entity": wandb.entity}
    return settings | {"group": group, "name": f"{group}-{backend}-from-{step}", "config": config}
