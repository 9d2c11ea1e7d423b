"""Reads a user's batches one epoch at a time, in steps, and finds a resumed run's position among them."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from unified_trainer.data.order import Position
from unified_trainer.dataflow import global_rng, pipeline
from unified_trainer.dataflow.split import RawBatches, SplitOptions
from unified_trainer.engine.protocol import EpochEnd, StepBatch
from unified_trainer.utils.errors import BatchOrigin, DataflowError, add_context
from unified_trainer.utils.user_code import EPOCH_KEYS, bind_context

_END = object()
_REPLAY_KEYS = ("random", "taken", "opened")
_MAX_EMPTY_EPOCHS = 1000
"""The epochs in a row to which a function as `limit` may give no batch."""


class BatchSource:
    """A re-iterable, a function that gives an iterable for each epoch, or a one-shot iterator.

    A one-shot iterator goes on where it stopped. If it has nothing left, that is an error when `strict`.
    A stream, which is training data without a length, also goes on where `limit` stopped it, and starts again
    only after its end.
    """

    def __init__(self, data: Any, split: SplitOptions, name: str, *, seed: int, strict: bool = True) -> None:
        self.name = f"`{name}`"
        pipeline.check_source(data, self.name)
        self.data, self.split = data, split
        self.seed, self._strict = seed, strict
        self._make = None
        if pipeline.is_factory(data):
            self._make = bind_context(data, EPOCH_KEYS, self.name, subject_is_optional=True)
        self.length = None if self._make else pipeline.known_length(data)
        self.is_one_shot = pipeline.is_one_shot(data)
        self._is_stream = split.kind == "train" and not self.is_one_shot and pipeline.may_be_endless(data)
        self.taken = 0
        """The batches that a stream or a one-shot iterator has given since it last ran out."""
        self.limit: int | None = None
        """The most batches that the latest epoch may have."""
        self.iterator: Any = None
        self._opened: dict[str, Any] | None = None
        """The epoch, the seed and the random state with which a stream's iterator began."""

    @property
    def is_stateful(self) -> bool:
        return hasattr(self.iterator, "get_state") and hasattr(self.iterator, "set_state")

    def check_reusable(self, epochs: int, fix: str = "") -> None:
        """Refuse to read a one-shot iterator for several epochs, if `strict`."""
        if self.is_one_shot and self._strict and epochs > 1:
            raise DataflowError(
                f"{self.name} is a {type(self.data).__name__} that can be read only once, so it would be "
                f"spent after the first of {epochs} epochs. Give a list, or a factory: a function that "
                f"makes it anew, as in `lambda: batches()`.{fix}"
            )

    def continue_from(self, earlier: "BatchSource") -> None:
        """Go on where an earlier run has left the same stream."""
        if self._is_stream and earlier.data is self.data:
            self.iterator, self.taken, self._opened = earlier.iterator, earlier.taken, earlier._opened

    def replay_state(self) -> dict[str, Any]:
        """Return what `open` needs, in another process, to start the next epoch as it would start here."""
        state = {"random": global_rng.capture(self.data), "taken": self.taken}
        return state | {"opened": self._opened} if self._is_stream and self.taken else state

    def open(self, epoch: int, *, used: int = 0, saved: dict[str, Any] | None = None) -> RawBatches:
        """Start an epoch. `saved` is what a checkpoint holds of it, and `used` how many batches are done."""
        saved, previous = saved or {}, self.iterator
        try:
            if "random" in saved:
                global_rng.restore(saved["random"], self.data)
            self.limit = self.split.limit(epoch)
            if "iterator" in saved:
                self._begin(epoch, self.seed)
                self._set_state(saved["iterator"])
                self.taken = saved.get("taken", 0) + used if self.is_one_shot or self._is_stream else 0
            elif self.is_one_shot:
                self._begin(epoch, self.seed)
                if saved and previous is None:
                    self._discard(epoch, saved.get("taken", 0) + used)
            else:
                self._find_start(epoch, saved)
                self._discard(epoch, used)
            if "random_now" in saved:
                global_rng.restore(saved["random_now"], self.data)
        except Exception as error:
            add_context(error, f"the start of {self.split.kind} epoch {epoch}")
            raise
        indices = itertools.count(used) if self.limit is None else range(used, self.limit)
        is_reused = self.is_one_shot or (self.iterator is previous and not self.taken)
        return self._read(epoch, indices, is_reused)

    def _find_start(self, epoch: int, saved: dict[str, Any]) -> None:
        """Bring the iterator to the epoch's first batch. A resumed stream is read again up to there."""
        taken = saved.get("taken", self.taken) if self._is_stream else 0
        if not taken:
            self._begin(epoch, self.seed)
        elif (opened := saved.get("opened", self._opened)) is not self._opened or taken != self.taken:
            assert opened is not None
            now = global_rng.capture(self.data)
            global_rng.restore(opened["random"], self.data)
            self._begin(opened["epoch"], opened["seed"])
            self._discard(epoch, taken)
            global_rng.restore(now, self.data)

    def _begin(self, epoch: int, seed: int) -> None:
        context, data = self.split.epoch_context(epoch), self.data
        if self._is_stream:
            self.taken, self._opened = 0, {"epoch": epoch, "seed": seed, "random": global_rng.capture(data)}
        if self._make:
            data = self._make(context)
            pipeline.check_source(data, f"What {self.name} returned")
        if self.split.kind == "train":
            _set_epoch(pipeline.loader_of(data), epoch)
        if self.iterator is None or not self.is_one_shot:
            self.iterator = pipeline.iterate(data, context, seed)

    def _set_state(self, state: Any) -> None:
        if not hasattr(self.iterator, "set_state"):
            raise TypeError(
                f"The checkpoint holds the state of an iterator, but that of {self.name}, a "
                f"{type(self.iterator).__name__}, has no `set_state`. Resume with the same kind of loader."
            )
        self.iterator.set_state(state)

    def _next(self, epoch: int, index: int) -> Any:
        batch = next(self.iterator, _END)
        if batch is _END and index == 0 and self._is_stream and self.taken:  # It ended with the last epoch.
            self._begin(epoch, self.seed)
            batch = next(self.iterator, _END)
        if batch is _END:
            self.taken = 0
        elif self.is_one_shot or self._is_stream:
            self.taken += 1
        return batch

    def _discard(self, epoch: int, count: int) -> None:
        for index in range(count):
            if self._next(epoch, index) is _END:
                raise DataflowError(
                    f"The checkpoint had used {count} batches, but {self.name} now has only {index}. Resume "
                    "with the same data."
                )

    def _read(self, epoch: int, indices: Iterable[int], may_be_spent: bool) -> RawBatches:
        for index in indices:
            origin = BatchOrigin(self.split.kind, epoch, index)
            try:
                batch = self._next(epoch, index)
                if batch is _END and index == 0 and may_be_spent and self._strict:
                    raise DataflowError(
                        f"{self.name} is spent: its {type(self.iterator).__name__} has no batch left. Give a "
                        "list, or a factory: a function that makes a new iterator each time."
                    )
            except Exception as error:
                add_context(error, origin)
                raise
            if batch is _END:
                return
            yield batch, origin


def _set_epoch(loader: Any, epoch: int) -> None:
    """Tell the epoch to the first that takes it: the loader, or one of its samplers."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    owners: list[Any] = [owner for owner in (loader, *samplers) if hasattr(owner, "set_epoch")]
    if owners:
        owners[0].set_epoch(epoch)


@dataclass
class EpochFeed:
    """Groups a source's batches into steps, one epoch at a time.

    A position's `row` counts the batches of its epoch, and its `state` says how to replay them. A step has
    `accumulation` batches, or the rest of its epoch. `convert` moves a batch to a framework, up to `ahead`
    batches early. Nothing is read ahead from an iterator that has a state, or from the next epoch.
    """

    source: BatchSource
    convert: Callable[[Any], Any] | None = None
    accumulation: int = 1
    ahead: int = 0
    _empty_epochs: int = 0

    def epoch_steps(self, position: Position) -> Iterator[StepBatch | EpochEnd]:
        """Yield the remaining steps of the position's epoch, and then its end."""
        source, epoch, used = self.source, position.epoch, position.row
        saved = position.state or {}
        replay = source.replay_state() | {key: saved[key] for key in _REPLAY_KEYS if key in saved}
        raw_batches = source.open(epoch, used=used, saved=position.state)
        calls = source.split.calls(raw_batches, self.convert, 0 if source.is_stateful else self.ahead)
        for first, origin in calls:
            batches, weight = [first], first.size
            for call, _ in itertools.islice(calls, self.accumulation - 1):
                batches.append(call)
                weight += call.size
            used += len(batches)
            yield StepBatch(batches, weight or 1, Position(epoch, used, replay), False, origin)
        self._empty_epochs = 0 if used else self._empty_epochs + 1
        yield EpochEnd(Position(epoch + 1), is_empty=not used)

    def is_exhausted(self, step: int, first_step: int, *, repeats: bool = True) -> bool:
        """Return whether the latest epoch shows that no further one will have a batch.

        That is a warning, or an error if the run has made no step since `first_step`.
        """
        is_limit_zero = self.source.limit == 0
        if not self._empty_epochs or (repeats and is_limit_zero and self._empty_epochs < _MAX_EMPTY_EPOCHS):
            return False
        problem = f"{self.source.name} has no batch" + (f" left after step {step}" if step else "")
        fix = "Check `limit`." if is_limit_zero else "Give a list, or another loader that can be read again."
        if step == first_step:
            raise DataflowError(f"{problem}. {fix}")
        warnings.warn(f"{problem}, so training ends before `max_steps`. {fix}", stacklevel=2)
        return True

    def length(self) -> int | None:
        """Return the number of batches in the latest epoch, if that is known without reading it."""
        known = (self.source.length, self.source.limit)
        return min((count for count in known if count is not None), default=None)

    def resumable_position(self, position: Position) -> Position:
        """Return the latest position with the state that another process needs to resume from it."""
        source = self.source
        if source.iterator is None:  # No epoch has begun in this process.
            return position
        state = dict(position.state) if position.row else source.replay_state()
        if source.is_stateful and (position.row or source.is_one_shot or source.taken):
            state |= {"iterator": source.iterator.get_state(), "random_now": global_rng.capture(source.data)}
        return replace(position, state=state)
