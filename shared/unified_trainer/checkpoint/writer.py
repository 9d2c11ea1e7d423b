"""Writes checkpoints that appear whole or not at all, in the background on request."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError

from unified_trainer.checkpoint.folder import ORBAX, ORBAX_FILES, file_records, foreign_names, write_group
from unified_trainer.checkpoint.manifest import (
    FileRecord,
    Manifest,
    Records,
    RunState,
    read_manifest,
    write_manifest,
)
from unified_trainer.config.schema import Storage
from unified_trainer.engine.protocol import Array, TensorState
from unified_trainer.models.source_files import FileContents, write_files
from unified_trainer.utils.errors import RunError
from unified_trainer.utils.files import atomic_folder, scratch_path

log = logging.getLogger(__name__)


class CheckpointWriter:
    """One save is under way at a time. Of several processes, all give Orbax their shards, and one commits."""

    def __init__(
        self,
        storage: Storage = "safetensors",
        *,
        background: bool = False,
        is_main: bool = True,
        quiet: bool = False,
    ) -> None:
        self._storage: Storage = storage
        self._leads = is_main
        self._level = logging.DEBUG if quiet else logging.INFO
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save") if background else None
        self._pending: Future[None] | None = None

    def save(
        self,
        path: Path,
        state: RunState,
        holder: TensorState,
        groups: Sequence[str],
        *,
        texts: Mapping[str, str | bytes] = {},
        replace: bool = False,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        """When this returns, the holder may change. `then` is called once the checkpoint is whole."""
        self.wait()
        groups = [group for group in groups if holder.layouts()[group].stored]
        with naming_failures(path), ExitStack() as stack:
            folder = (
                stack.enter_context(
                    atomic_folder(path, replace=replace, keep=foreign_names(path) if replace else ())
                )
                if self._leads
                else scratch_path(path)
            )
            finish = self._start(folder, holder, groups)
            unfinished = stack.pop_all()

        def commit() -> None:
            with naming_failures(path), unfinished:
                tensors = finish()
                if not self._leads:
                    return
                finish_folder(folder, state, self._storage, texts, tensors)
            log.log(self._level, "Saved %s", path)
            then()

        if self._thread:
            self._pending = self._thread.submit(commit)
        else:
            commit()

    def amend(self, path: Path, state: RunState) -> None:
        """For a step that is saved already, when its pass has ended since. The tensors stay."""
        self.wait()
        if self._leads:
            with naming_failures(path):
                write_manifest(path, read_manifest(path).model_copy(update=dict(state)))

    def check(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """Lets a background save end."""
        if self._thread:
            self._thread.shutdown()

    def _start(self, folder: Path, holder: TensorState, groups: Sequence[str]) -> Callable[[], Records]:
        if self._storage == "orbax":
            return ORBAX_FILES.load("Orbax").start_saving(folder / ORBAX, holder, groups)

        def copy(group: str) -> dict[str, Array]:
            return {name: holder.read(group, name) for name in holder.layouts()[group].stored}

        # A blocking save has one group in host memory at a time.
        copies = {group: copy(group) for group in groups if self._thread}
        return lambda: {
            group: write_group(folder, group, copies.pop(group, {}) or copy(group)) for group in groups
        }


def finish_folder(
    folder: Path,
    state: RunState,
    storage: Storage,
    texts: FileContents,
    tensors: Records,
    known: Mapping[str, FileRecord] = {},
) -> None:
    """Once the tensors are written. The files in `known` are not read again."""
    write_files(folder, texts)
    others = (file for file in sorted(folder.rglob("*")) if file.is_file() and file.name not in known)
    files = {**known, **file_records(folder, others)}
    write_manifest(folder, Manifest(**dict(state), storage=storage, tensors=tensors, files=files))


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not save {path}: {error}. Earlier checkpoints are untouched. Free some space or "
            "repair the disk, then run the same command again."
        ) from error
