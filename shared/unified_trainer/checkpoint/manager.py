"""The checkpoint manager, through which every interface saves, finds, resumes and prunes."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.manifest import RunState, read_manifest, write_manifest
from unified_trainer.checkpoint.mirror import Mirror
from unified_trainer.checkpoint.retention import Retention
from unified_trainer.checkpoint.run_folder import open_intact, remove_checkpoint, set_aside
from unified_trainer.checkpoint.writer import CheckpointWriter, WriteOptions, reporting_failed_save
from unified_trainer.engine.protocol import TensorState
from unified_trainer.loop.best import Best
from unified_trainer.loop.plan import ENDLESS


class CheckpointStore(Protocol):
    """The locations of a run's checkpoints: a `RunFolder` names them by step, a `Ledger` lists any paths."""

    def newest_intact(self) -> Checkpoint | None: ...

    def best(self) -> Checkpoint | None: ...

    def prune(self, best: Best | None, retention: Retention, up_to: float) -> list[int]:
        """Remove the checkpoints up to a step that the retention does not keep, and return the steps left."""


Store = TypeVar("Store", bound=CheckpointStore)


@dataclass
class CheckpointManager(Generic[Store]):
    """The checkpoints of one run. An interface supplies the store, the policy and the state to save."""

    store: Store
    retention: Retention = field(default_factory=Retention)
    options: WriteOptions = field(default_factory=WriteOptions)
    awaits_confirmation: bool = False
    """If set, a checkpoint displaces older ones only after `confirm` has reached its step.

    The update that ruins a model is itself finite, so only the next step shows the harm.
    """
    mirror: Mirror | None = None
    on_save: Callable[[Path], None] = lambda path: None
    """A function that gets each complete checkpoint, on the thread that calls `check` or `wait`."""
    barrier: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._writer = CheckpointWriter(self.options)
        self._sound_step = -1 if self.awaits_confirmation else ENDLESS
        self._unconfirmed: deque[tuple[Path, RunState]] = deque()
        self._unreported: deque[Path] = deque()
        self._prune_thread = ThreadPoolExecutor(1, thread_name_prefix="prune")
        self._pruning: Future[None] | None = None

    def resume(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, fetched from the mirror if that is ahead, or None."""
        if self.mirror:
            self.mirror.fetch()
        return self.store.newest_intact()

    def best(self) -> Checkpoint | None:
        return self.store.best()

    def save(
        self,
        path: Path,
        state: RunState,
        tensors: TensorState,
        groups: Sequence[str],
        *,
        texts: Mapping[str, str | bytes] = {},
        replace: bool = False,
    ) -> None:
        """Save these groups of tensors. They may change once this returns, even in a background save."""

        def committed() -> None:
            self._unconfirmed.append((path, state))
            self._unreported.append(path)

        self._wait_for_threads()  # So the disk needs room for only one checkpoint beyond the limit.
        self._writer.save(path, state, tensors, groups, texts=texts, replace=replace, then=committed)
        self._prune_confirmed()

    def amend(self, path: Path, state: RunState) -> None:
        """Replace the state of a saved step, as when its epoch has ended since. The tensors stay."""
        self._writer.wait()
        if self.options.is_main:
            with reporting_failed_save(path):
                write_manifest(path, read_manifest(path).model_copy(update=dict(state)))

    def prune(self, best: Best | None, *, up_to: float = math.inf) -> list[int]:
        """Apply the retention to the checkpoints up to a step, and return the steps of those that stay."""
        return self.store.prune(best, self.retention, up_to) if self.options.is_main else []

    def confirm(self, step: int) -> None:
        """Note that the checkpoints up to this step have sound weights."""
        self._sound_step = step

    def check(self) -> None:
        """Do what has become due since the last call, and raise the error of any background work."""
        self._writer.check()
        self._prune_confirmed()
        while self._unreported:
            self.on_save(self._unreported.popleft())

    def wait(self) -> None:
        """Wait until no process is saving or pruning."""
        self._wait_for_threads()
        self.barrier()
        self.check()

    def finish(self, *, has_died: bool = False) -> None:
        """Complete all work at the end of a run. One that has died loses its unconfirmed checkpoints."""
        self.wait()
        if has_died:
            self._discard_unconfirmed()
            self.barrier()
        if self.mirror:
            self.mirror.finish(self._sound_step)

    def close(self) -> None:
        """End the background threads, however the run has ended."""
        self._writer.close()
        self._prune_thread.shutdown()
        if self.mirror:
            self.mirror.close()

    def _prune_confirmed(self) -> None:
        if self._pruning and self._pruning.done():
            self._wait_for_pruning()
        newest = None
        while self._unconfirmed and self._unconfirmed[0][1].step <= self._sound_step:
            _, newest = self._unconfirmed.popleft()
        if newest and self.options.background:
            self._wait_for_pruning()
            self._pruning = self._prune_thread.submit(self._prune_and_mirror, newest)
        elif newest:
            self._prune_and_mirror(newest)

    def _prune_and_mirror(self, newest: RunState) -> None:
        steps = self.prune(newest.loop.best, up_to=newest.step)
        if self.mirror:
            self.mirror.request(steps, newest.step)

    def _discard_unconfirmed(self) -> None:
        """Remove the unconfirmed checkpoints but the first, which is set aside to be examined."""
        while self._unconfirmed:
            path, _ = self._unconfirmed.pop()
            if not self._unconfirmed:
                set_aside(path, "diverged", f"Every step has failed since {path}")
            elif checkpoint := open_intact(path):
                remove_checkpoint(checkpoint)

    def _wait_for_threads(self) -> None:
        self._writer.wait()
        self._prune_confirmed()
        self._wait_for_pruning()

    def _wait_for_pruning(self) -> None:
        pruning, self._pruning = self._pruning, None
        if pruning:
            pruning.result()
