"""What the loop tells its door."""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.loop.plan import LoopState


class Listener:
    """In the order of the calls. A subclass overrides what it needs."""

    _since = 0.0

    def begin(self, state: LoopState) -> None: ...

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        """After every step. Reading the result makes the host wait for the device."""

    def log(self, step: Step, result: StepResult) -> None: ...

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None:
        """The best is up to date."""

    def saving(self) -> None: ...

    def passed(self, state: LoopState) -> None:
        """After a `PassEnd`, with its evaluation and save."""

    def finishing(self, state: LoopState) -> None:
        """Before the last save."""

    def lap(self) -> float:
        """The seconds since the last lap, without evaluation and saving."""
        start, self._since = self._since, time.perf_counter()
        return self._since - start

    def off_the_clock(self) -> AbstractContextManager[None]:
        return self._pause()

    @contextmanager
    def _pause(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start
