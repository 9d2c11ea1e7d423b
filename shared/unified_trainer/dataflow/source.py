"""A user's batches, one pass at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from unified_trainer.dataflow import ambient
from unified_trainer.dataflow.callables import EPOCH_KEYS, with_context
from unified_trainer.dataflow.pipeline import (
    check_source,
    is_factory,
    is_one_shot,
    iterate,
    known_length,
    loader_of,
)
from unified_trainer.dataflow.split import Split
from unified_trainer.errors import DataflowError, Origin, locate

_END = object()


@dataclass
class Pass:
    """An epoch's raw batches, with their origins."""

    iterator: Iterator[Any]
    batches: Iterator[tuple[Any, Origin]]
    limit: int | None

    @property
    def is_stateful(self) -> bool:
        return hasattr(self.iterator, "get_state") and hasattr(self.iterator, "set_state")


class Source:
    """A re-iterable, a function that gives an iterable for each epoch, or a one-shot iterator.

    A one-shot iterator goes on where it stopped. If it has nothing left, that is an error when `strict`.
    """

    def __init__(self, data: Any, split: Split, name: str, *, seed: int, strict: bool = True) -> None:
        self.name = f"`{name}`"
        check_source(data, self.name)
        self.data, self.split, self._seed, self._strict = data, split, seed, strict
        self._make = None
        if is_factory(data):
            self._make = with_context(data, EPOCH_KEYS, self.name, subject_is_optional=True)
        self.length = None if self._make else known_length(data)
        self.is_one_shot = is_one_shot(data)
        self.taken = 0
        """The batches that a one-shot iterator has given since it last ran out."""
        self._last: Iterator[Any] | None = None

    def refuse_reuse(self, passes: int, fix: str = "") -> None:
        if self.is_one_shot and self._strict and passes > 1:
            raise DataflowError(
                f"{self.name} is a {type(self.data).__name__} that can be read only once, so it would be "
                f"spent after the first of {passes} epochs. Give a list, or a factory: a function that "
                f"makes it anew, as in `lambda: batches()`.{fix}"
            )

    def open(self, epoch: int, *, used: int = 0, saved: dict[str, Any] | None = None) -> Pass:
        """`saved` is what a checkpoint holds of this pass, and `used` how many of its batches are done."""
        saved = saved or {}
        try:
            if "random" in saved:
                ambient.restore(saved["random"], self.data)
            limit = self.split.limit(epoch)
            previous, iterator = self._last, self._iterator(epoch)
            self._last = iterator
            if "iterator" in saved:
                self._set_state(iterator, saved["iterator"])
            elif saved and not (self.is_one_shot and previous is not None):
                self._discard(iterator, saved.get("taken", 0) + used)
            if "random_now" in saved:
                ambient.restore(saved["random_now"], self.data)
        except Exception as error:
            locate(error, f"the start of {self.split.kind} epoch {epoch}")
            raise
        indices = itertools.count(used) if limit is None else range(used, limit)
        return Pass(
            iterator, self._read(iterator, epoch, indices, self.is_one_shot or iterator is previous), limit
        )

    def _iterator(self, epoch: int) -> Iterator[Any]:
        context, data = self.split.epoch_context(epoch), self.data
        if self._make:
            check_source(data := self._make(context), f"What {self.name} returned")
        if self.split.kind == "train":
            batches = getattr(loader := loader_of(data), "batch_sampler", None)
            owners = (loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
            if announce := next(
                (one.set_epoch for one in owners if one is not None and hasattr(one, "set_epoch")), None
            ):
                announce(epoch)
        if self._last is not None and self.is_one_shot and not isinstance(data, Iterator):
            return self._last  # A `Data` over a one-shot iterator
        return iterate(data, context, self._seed)

    def _set_state(self, iterator: Any, state: Any) -> None:
        if not hasattr(iterator, "set_state"):
            raise TypeError(
                f"The checkpoint holds the state of an iterator, but that of {self.name}, a "
                f"{type(iterator).__name__}, has no `set_state`. Resume with the same kind of loader."
            )
        iterator.set_state(state)

    def _discard(self, iterator: Iterator[Any], count: int) -> None:
        found = sum(1 for _ in itertools.islice(iterator, count))
        if found < count:
            raise DataflowError(
                f"The checkpoint had used {count} batches, but {self.name} now has only {found}. Resume with "
                "the same data."
            )
        self.taken = count if self.is_one_shot else 0

    def _read(
        self, iterator: Iterator[Any], epoch: int, indices: Any, may_be_spent: bool
    ) -> Iterator[tuple[Any, Origin]]:
        for index in indices:
            origin = Origin(self.split.kind, epoch, index)
            try:
                batch = next(iterator, _END)
                if batch is _END and index == 0 and may_be_spent and self._strict:
                    raise DataflowError(
                        f"{self.name} is spent: its {type(iterator).__name__} has no batch left. Give a "
                        "list, or a factory: a function that makes a new iterator each time."
                    )
            except Exception as error:
                locate(error, origin)
                raise
            if batch is _END:
                self.taken = 0
                return
            self.taken += self.is_one_shot
            yield batch, origin
