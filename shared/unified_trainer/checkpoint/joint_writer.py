"""Writes checkpoints to which every process gives its own shards."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from unified_trainer.checkpoint import shards
from unified_trainer.checkpoint.folder import ORBAX, ORBAX_FILES
from unified_trainer.checkpoint.manifest import RunState
from unified_trainer.checkpoint.writer import finish_folder, log, naming_failures
from unified_trainer.config.schema import Storage
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.distributed.world import World
from unified_trainer.engine.protocol import TensorState
from unified_trainer.models.source_files import FileContents
from unified_trainer.utils.errors import RunError
from unified_trainer.utils.files import atomic_folder, scratch_path

_WRITTEN, _WRITING, _FAILED = range(3)


class _Save(NamedTuple):
    path: Path
    written: Future[Any]
    commit: Callable[[], None]


class JointWriter:
    """As `CheckpointWriter`, but all processes make each call. Rank 0 commits once all have written.

    They agree only on the calling thread, between steps, where it cannot cross a step's own collectives.
    """

    def __init__(
        self, storage: Storage, world: World, assignment: DeviceAssignment, *, background: bool
    ) -> None:
        self._storage: Storage = storage
        self._world, self._assignment, self._background = world, assignment, background
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._unfinished = ExitStack()
        self._save: _Save | None = None
        self._commit: Future[None] | None = None

    def save(
        self,
        path: Path,
        state: RunState,
        holder: TensorState,
        groups: Sequence[str],
        *,
        texts: FileContents,
        then: Callable[[], object],
    ) -> None:
        self.wait()
        groups, folder = [group for group in groups if holder.layouts()[group].stored], scratch_path(path)
        with naming_failures(path):
            if self._world.is_main:
                self._unfinished.enter_context(atomic_folder(path))
            self._world.gather(0)  # The folder is there now, and empty.
            self._world.check_sees(folder)

            if self._storage == "orbax":
                write: Any = ORBAX_FILES.load("Orbax").start_saving(folder / ORBAX, holder, groups)
            else:
                write = shards.start_writing(
                    folder, holder, groups, self._assignment, copies=self._background
                )
        written = self._thread.submit(write)

        def commit() -> None:
            with naming_failures(path), self._unfinished:
                if self._storage == "orbax":
                    finish_folder(folder, state, self._storage, texts, written.result())
                else:
                    records = shards.collect(folder, holder, groups, self._assignment)
                    finish_folder(folder, state, self._storage, texts, *records)
            log.info("Saved %s", path)
            then()

        self._save = _Save(path, written, commit)
        if not self._background:
            self.wait()

    def check(self) -> None:
        if save := self._save:
            own = _WRITING if not save.written.done() else _FAILED if save.written.exception() else _WRITTEN
            states = self._world.gather(own)
            if own == _FAILED:
                with naming_failures(save.path):
                    save.written.result()
            if _FAILED in states:
                raise RunError(
                    f"Could not save {save.path}: rank {states.index(_FAILED)} could not write its part. "
                    "Earlier checkpoints are untouched. Free some space or repair the disk, then run the "
                    "same command again."
                )
            if _WRITING not in states:
                self._save, self._commit = (
                    None,
                    self._thread.submit(save.commit) if self._world.is_main else None,
                )
        if self._commit and self._commit.done():
            self._commit.result()

    def wait(self) -> None:
        if self._save:
            wait([self._save.written])
            self.check()
        if self._commit:
            self._commit.result()

    def close(self) -> None:
        """Lets a commit end. A save that has not come so far is dropped."""
        self._thread.shutdown()
        self._unfinished.__exit__(RunError, RunError("The run has ended."), None)
