"""Prunes after a save, once a later step has shown that the saved weights are sound."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from unified_trainer.checkpoint.run_folder import RunFolder, remove_checkpoint, set_aside
from unified_trainer.loop.plan import LoopState

log = logging.getLogger(__name__)


class Pruner:
    """Holds back `prune` for each checkpoint until it is whole and confirmed.

    The update that ruins a model is itself finite, so only the next step shows the harm. Until then, the
    checkpoint before it has to stay.
    """

    def __init__(self, folder: RunFolder, prune: Callable[[LoopState], object], *, background: bool) -> None:
        self.sound_step = -1
        """The checkpoints up to this step are known to be sound."""
        self._folder, self._prune = folder, prune
        self._written: deque[LoopState] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prune") if background else None
        self._pending: Future[object] | None = None

    def written(self, state: LoopState) -> None:
        """Note that a checkpoint is whole. Any thread may call this."""
        self._written.append(state)

    def check(self) -> None:
        """Prune if that is due, and raise the error of a pruning that failed in the background."""
        if self._pending and self._pending.done():
            self._wait()
        state = None
        while self._written and self._written[0].step <= self.sound_step:
            state = self._written.popleft()
        if state and self._thread:
            self._wait()
            self._pending = self._thread.submit(self._prune, state)
        elif state:
            self._prune(state)

    def wait(self) -> None:
        self.check()
        self._wait()

    def discard_unconfirmed(self) -> None:
        """Take a dead run's last checkpoints out of the run. The first stays, to be examined."""
        self.wait()
        steps = [state.step for state in self._written]
        self._written.clear()
        for step in steps[:0:-1]:
            if checkpoint := self._folder.whole(step):
                remove_checkpoint(checkpoint)
        for path in map(self._folder.checkpoint_path, steps[:1]):
            log.warning(
                "Every step has failed since %s. Renamed it to %s.", path, set_aside(path, "diverged")
            )

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
