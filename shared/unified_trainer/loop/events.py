"""The events that the loop reports to an interface."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from unified_trainer.engine.protocol import Step, StepResult
from unified_trainer.loop.plan import LoopState


class Listener:
    """The loop's events in their order, and a clock of training time. Override what you need."""

    _since = 0.0

    def begin(self, state: LoopState) -> None: ...

    def stepped(self, state: LoopState, step: Step, result: StepResult) -> None:
        """Handle any step. Reading the result makes the host wait for the device."""

    def log(self, step: Step, result: StepResult) -> None: ...

    def epoch_ending(self) -> None: ...

    def evaluated(self, state: LoopState, metrics: Mapping[str, float]) -> None: ...

    def saving(self) -> None: ...

    def epoch_ended(self, state: LoopState) -> None: ...

    def finishing(self, state: LoopState) -> None:
        """Handle the end of the run, before its last save."""

    def lap(self) -> float:
        """Return the seconds since the last lap, without evaluation and saving."""
        start, self._since = self._since, time.perf_counter()
        return self._since - start

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start
