"""The folder of a run that is going, in which several threads and ranks work at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unified_trainer.checkpoint.file_tasks import FileTask, run_divided
from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.run_folder import PIN, RunFolder
from unified_trainer.distributed.peers import Peers


class SharedRunFolder(RunFolder):
    """A run's folder as rank 0 has it. All ranks verify its checkpoints, and none goes while it is in use."""

    def __init__(self, path: Path, peers: Peers | None = None) -> None:
        super().__init__(path)
        self.peers = peers or Peers()
        self._pruning = threading.Lock()
        self._in_use: Path | None = None
        self._postponed: Checkpoint | None = None

    def saved_steps(self) -> list[int]:
        """Return the steps of the checkpoints, but for one that only waits to be removed."""
        with self._pruning:
            steps = super().saved_steps()
            if self._postponed:
                return [step for step in steps if self.checkpoint_path(step) != self._postponed.path]
            return steps

    @contextmanager
    def using(self, step: int) -> Iterator[Path]:
        """Yield a checkpoint's path, one at a time. If it is pruned meanwhile, it goes after the block."""
        with self._pruning:
            self._in_use = path = self.checkpoint_path(step)
        try:
            yield path
        finally:
            with self._pruning:
                postponed, self._postponed, self._in_use = self._postponed, None, None
                if postponed and not (path / PIN).exists():
                    super()._remove(postponed)

    def _verify(self, checkpoint: Checkpoint) -> None:
        task = FileTask(action="check", folder=checkpoint.path.name, files=checkpoint.manifest.files)
        run_divided(task, self.path, self.peers)
        checkpoint.mark_verified()

    def _remove(self, checkpoint: Checkpoint) -> None:
        with self._pruning:
            if checkpoint.path == self._in_use:
                self._postponed = checkpoint
            else:
                super()._remove(checkpoint)
