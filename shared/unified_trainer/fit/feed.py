"""The training batches of one call of `fit`, epoch after epoch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.ledger import entries_of
from unified_trainer.data.order import Position
from unified_trainer.dataflow.profiles import Splits
from unified_trainer.dataflow.source import BatchSource, EpochFeed
from unified_trainer.engine.protocol import EpochEnd, StepBatch
from unified_trainer.fit.options import FitOptions
from unified_trainer.fit.saving import load_state
from unified_trainer.fit.stepping import FitEngine
from unified_trainer.loop.plan import ENDLESS, LoopState
from unified_trainer.utils.seeds import derive_seed


class FitFeed:
    """Opens and checks the data, and feeds the loop. `earlier` is the data of the trainer's last run."""

    def __init__(
        self,
        engine: FitEngine,
        options: FitOptions,
        source: Checkpoint | None,
        data: Any,
        splits: Splits,
        earlier: BatchSource | None,
    ) -> None:
        self._engine, self._options, self._source = engine, options, source
        self.seed = engine.learner.random_seed() if options.seed is None else int(options.seed)
        self.first_epoch = source.manifest.data.position.epoch if source else 0
        epochs = 1 if options.last_epoch is None else options.last_epoch - self.first_epoch

        def open_source(data: Any, split: str, name: str, *, strict: bool) -> BatchSource:
            batches = BatchSource(data, splits[split], name, seed=self.seed, strict=strict)
            batches.check_reusable(epochs, " With `strict_data_reuse=False`, it goes on where it stopped.")
            return batches

        strict, held_out = options.strict_data_reuse, options.validation_data
        self.train = open_source(data, "train", "data", strict=strict and options.last_epoch is not None)
        if earlier and not source and (options.max_steps or splits["train"].has_limit):
            self.train.continue_from(earlier)
        self.epochs = EpochFeed(self.train, engine.learner.convert, options.gradient_accumulation_steps or 1)
        self.validation = None
        if held_out is not None:
            self.validation = open_source(held_out, "validation", "validation_data", strict=strict)

    def last_step(self, start: LoopState) -> int | None:
        """Return the step at which the run will end, if that can be known."""
        options, split, accumulation = self._options, self.train.split, self.epochs.accumulation
        lengths = [count for count in (self.train.length, split.fixed_limit) if count is not None]
        if options.last_epoch is None or not lengths or (split.has_limit and split.fixed_limit is None):
            return options.max_steps
        steps = math.ceil(min(lengths) / accumulation) * (options.last_epoch - self.first_epoch)
        return min(options.max_steps or ENDLESS, start.step + steps - start.position.row // accumulation)

    def items(self, start: LoopState) -> Iterator[StepBatch | EpochEnd]:
        """Yield the steps and the end of each epoch. `max_steps` ends one where a resume goes on."""
        options, source = self._options, self._source
        step, position, last_step = start.step, start.position, options.max_steps or ENDLESS
        owes_validation = source is not None and position.row and entries_of(source)[-1].get("interrupted")
        for epoch in range(position.epoch, ENDLESS if options.last_epoch is None else options.last_epoch):
            if step >= last_step and not owes_validation:
                return
            position = self._begin_epoch(epoch, position)
            items = self.epochs.epoch_steps(position)
            while True:
                is_cut_short = step >= last_step and position.row != self.epochs.length()
                item = EpochEnd(position) if is_cut_short else next(items)
                if isinstance(item, EpochEnd):
                    break
                yield item
                step, position = step + 1, item.position
            if options.last_epoch is None and self.epochs.is_exhausted(step, start.step):
                return
            yield item
            position, owes_validation = Position(), False

    def _begin_epoch(self, epoch: int, position: Position) -> Position:
        """Fire the epoch's hook, and return the position at which its batches start."""
        self.epoch = epoch
        engine = self._engine
        losses = engine.start_epoch()
        engine.learner.seed(derive_seed(self.seed, "epoch", epoch))
        engine.fire("before_epoch", epoch=epoch)
        saved = dict(position.state or {})
        if self._source and position.row:
            if "before_epoch" in engine.hooks:  # The checkpoint holds its changes to weights and optimizer.
                load_state(engine.learner, self._source)
            losses.load_state(saved.pop("tally"))
            return replace(position, state=saved)
        # The generators have been restored and seeded already, and a hook may have used them.
        saved = {key: saved[key] for key in ("taken", "opened", "iterator") if key in saved}
        return Position(epoch, 0, saved or None)
