"""The training loop, which an engine drives over a feed."""

from collections.abc import Generator, Iterable, Iterator
from typing import Any

from unified_trainer.engine.protocol import EpochEnd, Step, StepBatch, Stepper
from unified_trainer.loop.bookkeeper import Bookkeeper
from unified_trainer.loop.plan import LoopState, Plan
from unified_trainer.utils.seeds import derive_seed


class Loop(Bookkeeper):
    """Runs an engine on a feed that starts at the state's position. If the feed ends, so does the run."""

    def __init__(
        self, engine: Stepper, feed: Iterable[StepBatch | EpochEnd], plan: Plan, state: LoopState, **rest: Any
    ) -> None:
        """Take the engine and the feed, and then the fields of `Bookkeeper`."""
        super().__init__(plan, state, **rest)
        self._engine, self._feed = engine, iter(feed)

    def run(self) -> LoopState:
        self.begin()
        try:
            if not self.done:
                self._engine.drive(self)  # It calls `after_step` for each of `steps`.
        finally:
            if isinstance(self._feed, Generator):
                self._feed.close()
        self.finish()
        return self.state

    def steps(self) -> Iterator[Step]:
        plan, rank, number = self.plan, self.ranks.rank, self.state.step
        for item in self._feed:
            if isinstance(item, EpochEnd):
                self.end_epoch(item)
            else:
                number += 1
                indices = range(len(item.micro_batches))
                seeds = [derive_seed(plan.seed, "dropout", number, index, rank) for index in indices]
                yield Step(number, item, plan.schedule(number), seeds)
            if self.done or number >= plan.end:
                return
