"""Writes checkpoints atomically, in one process or in several, and in the background on request."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from unified_trainer.checkpoint import tensor_files
from unified_trainer.checkpoint.folder import ORBAX, ORBAX_FILES, foreign_names
from unified_trainer.checkpoint.manifest import Manifest, Records, RunState, write_manifest
from unified_trainer.config.schema import Storage
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.distributed.world import World
from unified_trainer.engine.protocol import TensorState
from unified_trainer.models.source_files import write_files
from unified_trainer.utils.errors import RunError, disk_failure
from unified_trainer.utils.files import atomic_folder, scratch_path

log = logging.getLogger(__name__)

_WRITTEN, _WRITING, _FAILED = range(3)

_Write = Callable[[], Records | None]
"""A function that writes tensors. It returns their records, unless they are shards or Orbax's."""


@dataclass(frozen=True)
class WriteOptions:
    storage: Storage = "safetensors"
    background: bool = False
    quiet: bool = False
    is_main: bool = True
    """True in the one process that commits checkpoints and prunes them."""
    writers: World | None = None
    """The processes, if each writes its shards and the main one must wait for them all."""
    assignment: DeviceAssignment = SINGLE_DEVICE


@contextmanager
def reporting_failed_save(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise disk_failure(f"save {path}", error) from error


class _JointSave(NamedTuple):
    path: Path
    written: Future[Records | None]
    commit: Callable[[], None]
    scratch: ExitStack


class CheckpointWriter:
    """Writes one checkpoint at a time: the tensors into a scratch folder, which a commit then renames.

    If there are several `writers`, all make each call. They agree only on the calling thread, between steps,
    where that cannot cross a step's own collectives.
    """

    def __init__(self, options: WriteOptions = WriteOptions()) -> None:
        self._options = options
        self._writes_shards = options.assignment.sharded and options.storage != "orbax"
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._joint: _JointSave | None = None
        self._committing: Future[None] | None = None

    def save(
        self,
        path: Path,
        state: RunState,
        tensors: TensorState,
        groups: Sequence[str],
        *,
        texts: Mapping[str, str | bytes] = {},
        replace: bool = False,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        """Start a save. The main process calls `then` once the checkpoint is complete."""
        self.wait()
        options, folder = self._options, scratch_path(path)
        specs = {group: stored for group in groups if (stored := tensors.layouts()[group].stored)}
        with reporting_failed_save(path), ExitStack() as stack:
            if options.is_main:
                keep = foreign_names(path) if replace else ()
                stack.enter_context(atomic_folder(path, replace=replace, keep=keep))
            if options.writers:
                options.writers.gather(0)  # The folder is there now, and empty.
                options.writers.check_shared_folder(folder)
            write = self._start_writing(folder, tensors, list(specs))
            scratch = stack.pop_all()

        def commit(finish_writing: _Write) -> None:
            with reporting_failed_save(path), scratch:
                records = finish_writing()
                if not options.is_main:
                    return
                assignment = options.assignment
                receipts = tensor_files.take_receipts(folder, assignment) if self._writes_shards else []
                records = records or tensor_files.tensor_records(specs, receipts)
                if self._writes_shards:
                    tensor_files.check_slices_cover(records)
                write_files(folder, texts)
                files = tensor_files.file_records(folder, receipts)
                manifest = Manifest(**dict(state), storage=options.storage, tensors=records, files=files)
                write_manifest(folder, manifest)
            log.log(logging.DEBUG if options.quiet else logging.INFO, "Saved %s", path)
            then()

        if options.writers:
            written = self._thread.submit(write)
            self._joint = _JointSave(path, written, lambda: commit(written.result), scratch)
        elif options.background:
            self._committing = self._thread.submit(commit, write)
        else:
            commit(write)
        if not options.background:
            self.wait()

    def check(self) -> None:
        """Commit a joint save once all have written, and raise the error of a save that has failed."""
        if self._joint:
            self._agree(self._joint)
        if self._committing and self._committing.done():
            self.wait()

    def wait(self) -> None:
        if self._joint:
            wait([self._joint.written])
            self._agree(self._joint)
        committing, self._committing = self._committing, None
        if committing:
            committing.result()

    def close(self) -> None:
        """Let a commit end. A joint save that has not come so far is dropped."""
        self._thread.shutdown()
        if self._joint:
            self._joint.scratch.__exit__(RunError, RunError("The run has ended."), None)

    def _start_writing(self, folder: Path, tensors: TensorState, groups: list[str]) -> _Write:
        """Take what a background save needs of the tensors, and return the function that writes them."""
        options = self._options
        if options.storage == "orbax":
            return ORBAX_FILES.load("Orbax").start_saving(folder / ORBAX, tensors, groups)
        if self._writes_shards:
            return tensor_files.start_sharded(folder, tensors, groups, options.assignment, options.background)
        return tensor_files.start_unsharded(folder, tensors, groups, options.is_main, options.background)

    def _agree(self, save: _JointSave) -> None:
        assert self._options.writers is not None
        status = _WRITING
        if save.written.done():
            status = _FAILED if save.written.exception() else _WRITTEN
        statuses = self._options.writers.gather(status)
        if status == _FAILED:
            with reporting_failed_save(save.path):
                save.written.result()
        if _FAILED in statuses:
            rank = statuses.index(_FAILED)
            raise disk_failure(f"save {save.path}", f"rank {rank} could not write its part")
        if _WRITING not in statuses:
            self._joint = None
            self._committing = self._thread.submit(save.commit)
