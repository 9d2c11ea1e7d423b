"""Keeps what an earlier run has left, when another starts in its folder."""

import itertools
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from unified_trainer.config.stored import CONFIG
from unified_trainer.loggers.files import METRICS, METRICS_CSV, SAMPLES, has_rows
from unified_trainer.loggers.starts import STARTS

log = logging.getLogger(__name__)

_LOGS = (METRICS_CSV, "tensorboard", "profile", STARTS, SAMPLES, METRICS)
"""The metrics go last, so that a move that was cut off is made again. W&B has a folder for each process."""


def free_earlier_name(taken: Collection[str]) -> str:
    return next(name for number in itertools.count(1) if (name := f"earlier-{number}") not in taken)


def keep_logs_aside(folder: Path, checkpoints: Collection[str] = ()) -> Path | None:
    """Move the logs and these checkpoints into a new `earlier-<number>` with a copy of their config.

    Returns that folder, or None if there was neither a row nor a checkpoint to keep.
    """
    if not checkpoints and not (has_rows(folder, METRICS) or has_rows(folder, SAMPLES)):
        return None
    aside = folder / free_earlier_name([path.name for path in folder.iterdir()])
    aside.mkdir()
    if (folder / CONFIG).exists():
        shutil.copyfile(folder / CONFIG, aside / CONFIG)
    for name in (*checkpoints, *_LOGS):
        if (folder / name).exists():
            (folder / name).rename(aside / name)
    if checkpoints:
        log.warning("A new run starts in %s, so the earlier one was moved to %s.", folder, aside)
    else:
        log.warning("%s has no checkpoint to go on from, so its logs were moved to %s.", folder, aside)
    return aside
