"""A run folder: who owns it, and which checkpoints it holds."""

import itertools
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest, read_manifest
from unified_trainer.checkpoint.retention import steps_to_remove
from unified_trainer.config.files import config_as_yaml
from unified_trainer.config.schema import RunConfig
from unified_trainer.disk import remove_folder, scratch_path, write_whole
from unified_trainer.errors import InputError
from unified_trainer.loop.best import Best

log = logging.getLogger(__name__)

CONFIG = "config.yaml"
_HEADER = "# The resolved config of a unified-trainer run folder, version 1.\n"
_CHECKPOINT = re.compile(r"checkpoint-(0|[1-9][0-9]*)")


def step_of(name: str) -> int | None:
    return int(found[1]) if (found := _CHECKPOINT.fullmatch(name)) else None


def is_own_config(content: bytes) -> bool:
    return content.startswith(_HEADER.strip().encode())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def saved_steps(self) -> list[int]:
        found = (step_of(path.name) for path in self.path.glob("checkpoint-*") if path.is_dir())
        return sorted(step for step in found if step is not None)

    @contextmanager
    def own(self) -> Iterator[None]:
        """Create the folder and be its only writer. The system frees the lock of a process that dies."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.refuse_foreign_files()
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or choose another `output_dir`."
            ) from None
        except OSError as error:
            raise InputError(
                f"`output_dir`: {self.path} cannot be used as a folder: {error.strerror}. Choose another."
            ) from None
        try:
            for leftover in self.path.glob(scratch_path(Path("checkpoint-*")).name):
                shutil.rmtree(leftover, ignore_errors=True)
            yield
        finally:
            lock.release()

    def refuse_foreign_files(self) -> None:
        """A run overwrites and removes files with these names, so they must be its own."""
        for folder in (resolved := self.path.resolve(), *resolved.parents):
            if (folder / MANIFEST).exists() and (folder == resolved or _CHECKPOINT.fullmatch(folder.name)):
                raise InputError(
                    f"`output_dir`: {folder} holds a {MANIFEST}, as a checkpoint does, and no run may lie "
                    "in one. To continue a run, name the run's folder. To go on from this checkpoint, name "
                    "it in `checkpoint.branch_from` and choose a new `output_dir`."
                )
        config = self.path / CONFIG
        if config.is_file() and is_own_config(config.read_bytes()):
            return
        if any(self.path.glob(f"checkpoint-*/{MANIFEST}")):
            return
        for pattern in (CONFIG, "metrics.jsonl", "metrics.csv", "checkpoint-[0-9]*"):
            for path in self.path.glob(pattern):
                raise InputError(
                    f"`output_dir` holds {path}, which no run of unified-trainer wrote, and a run would "
                    "replace it. Choose another folder."
                )

    def write_config(self, config: RunConfig) -> None:
        write_whole(self.path / CONFIG, _HEADER + config_as_yaml(config))

    def newest_manifest(self) -> Manifest | None:
        """Return the newest manifest that can be read. Nothing is verified or changed."""
        for step in reversed(self.saved_steps()):
            with suppress(DamagedCheckpoint):
                return read_manifest(self.checkpoint_path(step))
        return None

    def last_backend(self) -> str | None:
        return manifest.backend if (manifest := self.newest_manifest()) else None

    def newest_whole(self) -> Checkpoint | None:
        """The checkpoint to continue from, or None for a new run. Damaged ones are set aside."""
        for step in reversed(self.saved_steps()):
            if checkpoint := self.whole(step):
                return checkpoint
        if damaged := sorted(path.name for path in self.path.glob("checkpoint-*.damaged*")):
            raise InputError(
                f"{self.path} has no whole checkpoint left, only {', '.join(damaged)}. Restore one from a "
                "copy, or choose a new `output_dir` to start afresh."
            )
        return None

    def whole(self, step: int) -> Checkpoint | None:
        """A checkpoint, unless it is gone or damaged. A damaged one is set aside."""
        if not self.checkpoint_path(step).is_dir():
            return None
        try:
            checkpoint = Checkpoint(self.checkpoint_path(step))
            checkpoint.verify()
        except DamagedCheckpoint as damage:
            path = self.checkpoint_path(step)
            log.warning(
                "%s is damaged: %s. Renamed it to %s.", path, damage.reason, set_aside(path, "damaged")
            )
            return None
        return checkpoint

    def prune(self, best: Best | None, limit: int | None, keep_every: int | None = None) -> None:
        spared = best.step if best else None
        for step in steps_to_remove(self.saved_steps(), best=spared, limit=limit, keep_every=keep_every):
            if self.whole(step):
                remove_folder(self.checkpoint_path(step))


def set_aside(path: Path, why: str) -> str:
    """Give a checkpoint a name under which no run finds or prunes it, and return that name."""
    names = (f"{path.name}.{why}" + f".{number}" * (number > 1) for number in itertools.count(1))
    return path.rename(next(free for name in names if not (free := path.with_name(name)).exists())).name


def supersede(path: Path) -> None:
    """For a checkpoint that is ahead of the one that a run has gone on from."""
    log.warning(
        "%s is from a later step than the run. Renamed it to %s.", path, set_aside(path, "superseded")
    )
