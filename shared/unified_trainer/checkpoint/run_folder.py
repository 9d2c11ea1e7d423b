"""A run's folder: its lock, and the checkpoints in it."""

import itertools
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest, read_manifest
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.config.files import config_as_yaml
from unified_trainer.config.schema import RunConfig
from unified_trainer.config.stored import CONFIG, header_for, is_stored_config
from unified_trainer.loggers.files import METRICS, METRICS_CSV, SAMPLES
from unified_trainer.loop.best import Best
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import (
    remove_folder,
    scratch_path,
    write_atomically,
)

log = logging.getLogger(__name__)

LOCK = ".lock"
PIN = "adapters.txt"
"""The file in a checkpoint that lists the runs whose adapters need it. It protects it from pruning."""
_PRUNED = ".{}.pruned"
"""The manifest of a pruned checkpoint whose folder stays, because a user has put files into it."""
_CHECKPOINT = re.compile(r"checkpoint-(0|[1-9][0-9]*)")


def step_of(name: str) -> int | None:
    return int(found[1]) if (found := _CHECKPOINT.fullmatch(name)) else None


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


class RunFolder:
    """A `CheckpointStore` whose checkpoints are named `checkpoint-<step>`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoint_path(self, step: int) -> Path:
        return self.path / checkpoint_name(step)

    def free_path(self, step: int) -> Path:
        """Return where to save a step, after renaming a folder in which pruning has left a user's files."""
        path = self.checkpoint_path(step)
        if _is_pruned(path):
            if path.exists():
                set_aside(path, "kept", f"{path} holds only files of yours")
            _pruned_path(path).unlink()
        return path

    def saved_steps(self) -> list[int]:
        """Return the steps of the checkpoints, intact or not, from one listing of the folder."""
        entries = {}
        with suppress(OSError), os.scandir(self.path) as listing:
            entries = {entry.name: entry for entry in listing}
        return sorted(
            step
            for name, entry in entries.items()
            if (step := step_of(name)) is not None
            and entry.is_dir()
            and not (_PRUNED.format(name) in entries and _is_pruned(self.path / name))
        )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the folder and lock it. The system frees the lock of a process that dies."""
        lock = FileLock(self.path / LOCK, blocking=False)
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
        """Refuse a folder in which a run would overwrite or remove someone else's files."""
        resolved = self.path.resolve()
        for folder in (resolved, *resolved.parents):
            if (folder / MANIFEST).exists() and (folder == resolved or _CHECKPOINT.fullmatch(folder.name)):
                raise InputError(
                    f"`output_dir`: {folder} holds a {MANIFEST}, as a checkpoint does, and no run may lie "
                    "in one. To continue a run, name the run's folder. To go on from this checkpoint, name "
                    "it in `checkpoint.branch_from` and choose a new `output_dir`."
                )
        self._refuse_foreign_newest()
        config = self.path / CONFIG
        has_our_config = config.is_file() and is_stored_config(config.read_bytes())
        if has_our_config or any(self.path.glob(f"checkpoint-*/{MANIFEST}")):
            return
        for pattern in (CONFIG, METRICS, METRICS_CSV, SAMPLES, "checkpoint-[0-9]*"):
            if path := next(self.path.glob(pattern), None):
                raise InputError(
                    f"`output_dir` holds {path}, which no run of unified-trainer wrote, and a run would "
                    "replace it. Choose another folder."
                )

    def write_config(self, config: RunConfig) -> None:
        write_atomically(self.path / CONFIG, header_for(config.output_dir) + config_as_yaml(config))

    def newest_manifest(self, steps: list[int] | None = None) -> Manifest | None:
        """Return the newest readable manifest, of these steps or of all. Nothing is verified or changed."""
        for step in reversed(self.saved_steps() if steps is None else steps):
            with suppress(DamagedCheckpoint):
                return read_manifest(self.checkpoint_path(step))
        return None

    def last_backend(self) -> str | None:
        return manifest.backend if (manifest := self.newest_manifest()) else None

    def _refuse_foreign_newest(self) -> None:
        """Refuse to go on from a checkpoint that was copied here from another run."""
        newest = self.newest_manifest()
        if not (newest and newest.config) or newest.config.output_dir == self.path:
            return
        for step in self.saved_steps():
            with suppress(DamagedCheckpoint):
                local = read_manifest(self.checkpoint_path(step))
                was_saved_here = local.config and local.config.output_dir == self.path
                if was_saved_here and not local.may_be_same_run(newest):
                    raise InputError(
                        f"{self.checkpoint_path(newest.step)} is from another run than "
                        f"{checkpoint_name(step)} beside it: from {newest.config.output_dir}. Move one of "
                        "them out of the folder."
                    )

    def newest_intact(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None for a new run. Damaged ones are set aside."""
        if checkpoint := self.first_intact():
            return checkpoint
        if damaged := sorted(path.name for path in self.path.glob("checkpoint-*.damaged*")):
            raise InputError(
                f"{self.path} has no whole checkpoint left, only {', '.join(damaged)}. Restore one from a "
                "copy, or choose a new `output_dir` to start afresh."
            )
        return None

    def first_intact(self) -> Checkpoint | None:
        """Do as `newest_intact` does, but return None also if all are damaged, as a mirror may have more."""
        return next(filter(None, map(self.open_intact, reversed(self.saved_steps()))), None)

    def open_intact(self, step: int) -> Checkpoint | None:
        return open_intact(self.checkpoint_path(step), self._verify)

    def best(self) -> Checkpoint | None:
        """Return the checkpoint that the newest one names as the run's best, if it names any."""
        steps = self.saved_steps()
        newest = self.newest_manifest(steps)
        if newest is None or newest.best_step is None:
            return None
        path = self.checkpoint_path(newest.best_step)
        if newest.best_step not in steps:
            raise InputError(
                f"The best checkpoint of the run, {path}, is gone. Restore it, or name another, such as "
                f"{self.checkpoint_path(steps[-1])}."
            )
        return Checkpoint(path)

    def supersede_after(self, step: int) -> None:
        """Set aside the checkpoints that are ahead of the step from which the run goes on."""
        for later in self.saved_steps():
            if later > step:
                path = self.checkpoint_path(later)
                set_aside(path, "superseded", f"{path} is from a later step than the run")

    def prune(self, best: Best | None, retention: Retention, up_to: float) -> list[int]:
        """Remove the checkpoints beyond the limit, and return the steps that stay.

        Those after the step `up_to` are left out: they neither count nor go.
        """
        steps = [step for step in self.saved_steps() if step <= up_to]
        for step in retention.steps_to_remove(steps, best.step if best else None):
            is_spared = _is_spared(self.checkpoint_path(step), self.checkpoint_path(steps[-1]))
            if not is_spared and (checkpoint := self.open_intact(step)):
                self._remove(checkpoint)
                steps.remove(step)
        return steps

    def _verify(self, checkpoint: Checkpoint) -> None:
        checkpoint.verify()

    def _remove(self, checkpoint: Checkpoint) -> None:
        remove_checkpoint(checkpoint)


def _is_spared(path: Path, newest: Path) -> bool:
    """Return whether an adapter needs the checkpoint, or someone has copied it here from another run."""
    if (path / PIN).exists():
        return True
    with suppress(DamagedCheckpoint):
        return not read_manifest(path).may_be_same_run(read_manifest(newest))
    return False


def open_intact(path: Path, verify: Callable[[Checkpoint], None] = Checkpoint.verify) -> Checkpoint | None:
    """Return a verified checkpoint, or None if it is gone or damaged. A damaged one is set aside."""
    if not path.is_dir() or _is_pruned(path):
        return None
    try:
        checkpoint = Checkpoint(path)
        verify(checkpoint)
    except DamagedCheckpoint as damage:
        set_aside(path, "damaged", f"{path} is damaged: {damage.reason}")
        return None
    return checkpoint


def remove_checkpoint(checkpoint: Checkpoint) -> None:
    """Remove the files that a checkpoint's manifest lists. Any others stay where they are."""
    path = checkpoint.path
    files = {path / name for name in (MANIFEST, *checkpoint.manifest.files)}
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(path)}

    def is_ours(entry: Path) -> bool:
        return entry in files or (entry.is_dir() and (entry in folders or entry.parent != path))

    if path.is_symlink() or all(map(is_ours, path.rglob("*"))):
        remove_folder(path)
        return
    (path / MANIFEST).replace(_pruned_path(path))
    for file in files:
        file.unlink(missing_ok=True)
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def _pruned_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(_PRUNED.format(checkpoint.name))


def _is_pruned(checkpoint: Path) -> bool:
    return _pruned_path(checkpoint).exists() and not (checkpoint / MANIFEST).exists()


def set_aside(path: Path, suffix: str, reason: str) -> Path:
    """Give a checkpoint a name under which no run finds or prunes it, and warn with the reason."""
    new_path = path.rename(first_free(lambda number: path.with_name(f"{path.name}.{suffix}{number}")))
    log.warning("%s. Renamed it to %s.", reason, new_path.name)
    return new_path


def first_free(path_with: Callable[[str], Path]) -> Path:
    """Return the first path that does not exist, of those with no number, with `.2`, with `.3` and so on."""
    numbers = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    return next(path for path in map(path_with, numbers) if not path.exists())
