"""Turns a raw batch into the arguments of a loss, as the dataflow options of its split say."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from unified_trainer.config.data import STAGE_OPTIONS
from unified_trainer.dataflow.reduce import Reduce
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.schema.types import is_integer
from unified_trainer.utils.errors import BatchOrigin, DataflowError, add_context, check_choice
from unified_trainer.utils.prefetch import read_ahead
from unified_trainer.utils.trees import describe, leading_size
from unified_trainer.utils.user_code import BATCH_KEYS, EPOCH_KEYS, Context, bind_context

Spec = str | Mapping[str, Any] | Callable[..., Any]
Collate = Callable[[Context], Any]
RawBatches = Iterator[tuple[Any, BatchOrigin]]
"""A source's batches as it gives them, each with its origin."""


class SplitOptions:
    """The steps from one split's batches to the loss. Registered names have been looked up already."""

    def __init__(self, kind: str, options: Mapping[str, Any], loss: Loss, trainer: Any) -> None:
        self.kind, self.loss, self.trainer = kind, loss, trainer
        self._names = names = STAGE_OPTIONS[kind]
        collate, bind, transform = (options.get(names[key]) for key in ("collate", "bind", "transform"))
        self._collate: Collate | None = None
        if bind is True or (isinstance(bind, str) and bind == "auto"):
            self._collate = lambda context: loss.bind(context["batch"])
        elif bind is not None:
            self._collate = compile_spec(bind, names["bind"])
        if collate is not None:
            self._collate = compile_spec(collate, names["collate"])
        self._transform = None
        if transform is not None:
            self._transform = bind_context(transform, BATCH_KEYS, f"`{names['transform']}`")
        self.runs_code = any(map(_has_function, (collate, bind, transform)))

        limit, reduce = options.get(names["limit"]), options.get(names["reduce"])
        self.fixed_limit = None if callable(limit) else self._check_limit(limit, "is")
        self.has_limit = limit is not None
        self._limit = None
        if callable(limit):
            self._limit = bind_context(limit, EPOCH_KEYS, f"`{names['limit']}`", subject_is_optional=True)
        self.reduce: Reduce = "mean" if reduce is None else reduce
        if not callable(self.reduce):
            check_choice(f"`{names['reduce']}`", self.reduce, ("mean", "sum", "last"), DataflowError)

    def epoch_context(self, epoch: int) -> dict[str, Any]:
        return {"epoch": epoch, "kind": self.kind, "trainer": self.trainer}

    def limit(self, epoch: int) -> int | None:
        """Return the largest number of batches in an epoch."""
        if self._limit is None:
            return self.fixed_limit
        return self._check_limit(self._limit(self.epoch_context(epoch)), "gave")

    def _check_limit(self, limit: Any, verb: str) -> int | None:
        if limit is not None and not (is_integer(limit) and limit >= 0):
            raise DataflowError(
                f"`{self._names['limit']}` {verb} {limit!r}, but a limit is a number of batches: a whole "
                "number from 0 on, or None."
            )
        return None if limit is None else int(limit)

    def prepare(self, batch: Any, origin: BatchOrigin) -> Any:
        """Collate or bind, then transform."""
        if self._collate is None and self._transform is None:
            return batch
        context = {"batch": batch, "batch_index": origin.batch_index, **self.epoch_context(origin.epoch)}
        try:
            if self._collate:
                context["batch"] = self._collate(context)
            if self._transform:
                context["batch"] = self._transform(context)
                if context["batch"] is None:
                    raise DataflowError(f"`{self._names['transform']}` returned None. Return the batch.")
        except Exception as error:
            add_context(error, origin)
            raise
        return context["batch"]

    def call(self, batch: Any, origin: BatchOrigin, convert: Callable[[Any], Any] | None = None) -> Call:
        """Turn a batch from the source into the loss's arguments. `convert` moves it to a framework."""
        batch = self.prepare(batch, origin)
        try:
            size = leading_size(batch)
            return self.loss.arguments(convert(batch) if convert else batch, size, named=bool(self._collate))
        except Exception as error:
            add_context(error, origin)
            raise

    def calls(
        self, batches: RawBatches, convert: Callable[[Any], Any] | None, ahead: int
    ) -> Iterator[tuple[Call, BatchOrigin]]:
        """Apply `call` to each batch, `ahead` batches before it is needed."""
        calls = ((self.call(batch, origin, convert), origin) for batch, origin in batches)
        return read_ahead(calls, ahead) if ahead else calls


def _has_function(spec: Any) -> bool:
    return any(map(callable, spec.values())) if isinstance(spec, Mapping) else callable(spec)


def _xy(batch: Any) -> Any:
    if isinstance(batch, Mapping) and "x" in batch and "y" in batch:
        return batch
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return {"x": batch[0], "y": batch[1]}
    raise DataflowError(
        f"`xy` takes a pair, or a mapping with `x` and `y`, but the batch is {describe(batch)}. "
        "Pick the parts with a mapping, as in {'x': KEY, 'y': KEY}."
    )


def _auto(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {"x": batch["x"]} if "x" in batch and "y" not in batch else batch
    return _xy(batch) if isinstance(batch, tuple | list) and len(batch) >= 2 else {"x": batch}


BUILT_IN: dict[str, Callable[[Any], Any]] = {"x": lambda batch: {"x": batch}, "xy": _xy, "auto": _auto}


def compile_spec(spec: Any, option: str) -> Collate:
    """Check a spec and return its function. A `Dataflow` has looked up any name that is not built in."""
    if isinstance(spec, str):
        return lambda context: BUILT_IN[spec](context["batch"])
    if isinstance(spec, Mapping) and not callable(spec):
        selectors = {name: _selector(name, selector, option) for name, selector in spec.items()}
        return lambda context: {name: select(context) for name, select in selectors.items()}
    if callable(spec):
        return bind_context(spec, BATCH_KEYS, f"`{option}`")
    raise DataflowError(
        f"`{option}` is {spec!r}. Give `x`, `xy`, `auto`, a registered name, a mapping or a function."
    )


def _selector(name: Any, selector: Any, option: str) -> Collate:
    if not isinstance(name, str):
        raise DataflowError(f"`{option}` has the key {name!r}, but its keys name arguments. Give a text.")
    if callable(selector):
        return bind_context(selector, BATCH_KEYS, f"The selector for `{name}` in `{option}`")
    path = tuple(selector) if isinstance(selector, tuple | list) else (selector,)
    if not path or not all(isinstance(key, str) or is_integer(key) for key in path):
        raise DataflowError(
            f"`{option}` selects `{name}` with {selector!r}. Give a key, an index, a path of at least one of "
            "them, or a function."
        )

    def select(context: Context) -> Any:
        value = context["batch"]
        for depth, key in enumerate(path):
            if not _contains(value, key):
                reached = "batch" + "".join(f"[{step!r}]" for step in path[:depth])
                raise DataflowError(
                    f"`{option}` selects `{name}` with {selector!r}, but {reached} has no "
                    f"{'key' if isinstance(key, str) else 'index'} {key!r}: it is {describe(value)}."
                )
            value = value[key]
        return value

    return select


def _contains(value: Any, key: Any) -> bool:
    if isinstance(key, str):
        return isinstance(value, Mapping) and key in value
    return isinstance(value, tuple | list) and -len(value) <= key < len(value)
