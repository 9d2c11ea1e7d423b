"""`Data`: a lazy pipeline from samples to batches."""

import itertools
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from unified_trainer.data.order import shuffled_rows
from unified_trainer.schema.types import is_integer
from unified_trainer.utils.errors import DataflowError, add_context
from unified_trainer.utils.prefetch import prefetch
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.trees import describe, stack
from unified_trainer.utils.user_code import EPOCH_KEYS, bind_context

_ITEM_KEYS = ("item", "index")


class _Run(NamedTuple):
    """The inputs of one run through a pipeline, which decide its items and their order."""

    context: Mapping[str, Any]
    seed: int
    repeats: tuple[int, ...] = ()


def check_source(source: Any, name: str) -> None:
    is_iterable = hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    if isinstance(source, str | bytes | Mapping) or not (is_iterable or callable(source)):
        raise DataflowError(
            f"{name} is {describe(source)}. Give a list or another iterable, or a function that returns one."
        )


def is_factory(source: Any) -> bool:
    return callable(source) and (isinstance(source, type) or not hasattr(source, "__iter__"))


def known_length(source: Any) -> int | None:
    if isinstance(source, Data):
        return source._length
    try:
        length = len(source)
    except TypeError:  # Also from a torch loader over a stream, which does have `__len__`
        return None
    return None if length == sys.maxsize else length  # That is what Grain's endless data sets give.


def may_be_endless(source: Any) -> bool:
    """Return whether a source is a stream: it has no length, and no function makes it for each epoch."""
    if isinstance(source, Data):
        return source._endless or source._is_stream
    return not is_factory(source) and known_length(source) is None


def is_one_shot(source: Any) -> bool:
    return source._one_shot if isinstance(source, Data) else isinstance(source, Iterator)


def loader_of(source: Any) -> Any:
    """Return the iterable that a pipeline starts from, or any other source as it is."""
    return source._loader if isinstance(source, Data) else source


def iterate(source: Any, context: Mapping[str, Any], seed: int) -> Iterator[Any]:
    """Start an epoch of any source. A `Data` learns its number, and the seed for a shuffle that has none."""
    return iter(source._items(_Run(context, seed)) if isinstance(source, Data) else source)


@dataclass(frozen=True, eq=False)
class Data:
    """A lazy pipeline, started with `from_`. Each method returns a new one, and reads nothing yet."""

    _items: Callable[[_Run], Iterable[Any]] = field(repr=False)
    _length: int | None = None
    _one_shot: bool = False
    _endless: bool = False
    _is_stream: bool = False
    _loader: Any = field(default=None, repr=False)

    @classmethod
    def from_(cls, source: Iterable[Any] | Callable[..., Iterable[Any]]) -> "Data":
        """Start a pipeline from an iterable, or from a function that returns one for each epoch."""
        check_source(source, "The source of `Data.from_`")
        if isinstance(source, Data):
            return source
        if is_factory(source):
            assert callable(source)
            make = bind_context(source, EPOCH_KEYS, "The source of `Data.from_`", subject_is_optional=True)
            return cls(lambda run: iterate(make(run.context), run.context, run.seed))
        uses = itertools.count()

        def items(run: _Run) -> Iterator[Any]:
            if isinstance(source, Iterator) and next(uses):
                raise DataflowError(
                    f"The source of `Data.from_`, a {type(source).__name__}, is spent: it can be read only "
                    "once. Give a list, or a function that makes it anew."
                )
            yield from iterate(source, run.context, run.seed)

        length = known_length(source)
        return cls(items, length, is_one_shot(source), _is_stream=length is None, _loader=source)

    def __iter__(self) -> Iterator[Any]:
        return self.epoch(0)

    def epoch(self, epoch: int) -> Iterator[Any]:
        """Iterate over one epoch. Plain iteration gives epoch 0, and a trainer asks for each in turn."""
        return iterate(self, {"epoch": epoch, "kind": "train", "trainer": None}, secrets.randbits(64))

    def map(self, function: Callable[..., Any]) -> "Data":
        """Replace each item with the result of a function, which may name `item` and `index`."""
        results = self._results(function, "map")
        return replace(self, _items=lambda run: (result for _, result in results(run)))

    def filter(self, predicate: Callable[..., Any]) -> "Data":
        """Keep the items for which a predicate is true. It may name `item` and `index`."""
        results = self._results(predicate, "filter")
        return replace(self, _items=lambda run: (item for item, keep in results(run) if keep), _length=None)

    def _results(self, function: Callable[..., Any], method: str) -> Callable[[_Run], Iterator[Any]]:
        call = bind_context(function, _ITEM_KEYS, f"The function of `{method}`")

        def results(run: _Run) -> Iterator[Any]:
            for index, item in enumerate(self._items(run)):
                try:
                    result = call({"item": item, "index": index})
                except Exception as error:
                    add_context(error, f"`{method}`, at item {index}")
                    raise
                yield item, result

        return results

    def batch(self, size: int, drop_last: bool = False) -> "Data":
        """Stack samples into batches with NumPy, keeping their tuples and mappings."""
        _check_count(size, "batch", minimum=1)

        def batches(run: _Run) -> Iterator[Any]:
            samples = iter(self._items(run))
            while (group := list(itertools.islice(samples, size))) and not (drop_last and len(group) < size):
                yield stack(group)

        length = self._length and (self._length + (0 if drop_last else size - 1)) // size
        return replace(self, _items=batches, _length=length)

    def take(self, count: int) -> "Data":
        """Keep the first `count` items of each epoch."""
        _check_count(count, "take")
        length = count if self._endless else self._length and min(self._length, count)
        finite = replace(self, _length=length, _endless=False, _is_stream=False)
        return replace(finite, _items=lambda run: itertools.islice(self._items(run), count))

    def repeat(self, times: int | None = None) -> "Data":
        """Repeat the items, by default for ever. An earlier `shuffle` orders each repeat anew."""
        if times is not None:
            _check_count(times, "repeat")

        def repeated(run: _Run) -> Iterator[Any]:
            for index in itertools.islice(itertools.count(), times):
                is_empty = True
                for item in self._items(run._replace(repeats=(*run.repeats, index))):
                    is_empty = False
                    yield item
                if is_empty:
                    return

        length = None if times is None else self._length and self._length * times
        return replace(self, _items=repeated, _length=length, _endless=self._endless or times is None)

    def shuffle(self, seed: int | None = None) -> "Data":
        """Shuffle an epoch's items in memory. Their order follows from the seed and the epoch.

        Without a seed, a trainer uses its own, and plain iteration gives a new order each time.
        """
        if seed is not None:
            _check_count(seed, "shuffle")
        if self._endless:
            raise DataflowError("`shuffle` cannot hold an endless `repeat`. Shuffle first, then repeat.")

        def shuffled(run: _Run) -> Iterator[Any]:
            items = list(self._items(run))
            key = derive_seed(run.seed if seed is None else int(seed), "shuffle", *run.repeats)
            order = shuffled_rows(np.arange(len(items)), len(items), key, run.context["epoch"])
            yield from (items[row] for row in order.tolist())

        return replace(self, _items=shuffled, _is_stream=False)

    def prefetch(self, size: int = 1) -> "Data":
        """Make up to `size` items ahead, on a thread."""
        _check_count(size, "prefetch", minimum=1)
        return replace(self, _items=lambda run: prefetch(self._items(run), size))


def _check_count(value: Any, method: str, minimum: int = 0) -> None:
    if not is_integer(value) or value < minimum:
        raise DataflowError(f"`{method}` takes a whole number from {minimum} on, not {value!r}.")
