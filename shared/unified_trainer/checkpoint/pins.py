"""Keeps the checkpoint on which an adapter was trained from being pruned."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST
from unified_trainer.checkpoint.run_folder import PIN, RunFolder, step_of
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import (
    atomic_folder,
    sha256_of,
)

log = logging.getLogger(__name__)

BASE_COPY = "base-checkpoint"
"""The copy, in an adapter's run folder, of a base that could not be pinned."""


def keep_base(base: Checkpoint, run_folder: Path) -> bool:
    """Pin the base of the run's adapter, or copy it into the run's folder. Return whether it was copied."""
    if step_of(base.path.resolve().name) is None:  # It lies where nothing prunes.
        return False
    try:
        _pin(base.path, run_folder)
    except OSError:
        copy = run_folder / BASE_COPY
        if not copy.exists():
            log.info("%s is read-only, and its run might prune it, so it is copied to %s.", base.path, copy)
            with atomic_folder(copy) as folder:
                for name in (MANIFEST, *base.manifest.files):
                    if not name.removeprefix("orbax/").startswith("optimizer"):
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(base.path / name, folder / name)
        return (copy / MANIFEST).is_file() and sha256_of(copy / MANIFEST) == sha256_of(base.path / MANIFEST)
    return False


def pin_for_neighbours(run_folder: Path) -> None:
    """Pin a run's checkpoints for the adapters in the folders beside it. Format 1 had no pins."""
    path = run_folder.resolve()
    with suppress(OSError):
        for neighbour in path.parent.iterdir():
            with suppress(InputError, OSError):
                manifest = RunFolder(neighbour).newest_manifest()
                if manifest and manifest.base and manifest.base.from_run:
                    base = (neighbour / manifest.base.from_run).resolve()
                    if base.parent == path and (base / MANIFEST).exists():
                        _pin(base, neighbour)


def _pin(checkpoint: Path, run_folder: Path) -> None:
    pin, line = checkpoint / PIN, os.fsencode(run_folder.resolve())
    if not pin.exists() or line not in pin.read_bytes().splitlines():
        with pin.open("ab") as file:
            file.write(line + b"\n")
        log.info("%s is the adapter's base, and is not pruned until you remove its %s.", checkpoint, PIN)
