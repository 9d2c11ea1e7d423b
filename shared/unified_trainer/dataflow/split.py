"""The checked dataflow options of the training or the validation data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from unified_trainer.config.data import STAGE_OPTIONS
from unified_trainer.dataflow.reduce import Reduce, check_reduce
from unified_trainer.dataflow.specs import Collate, compile_spec
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.utils.callables import BATCH_KEYS, EPOCH_KEYS, bind_context
from unified_trainer.utils.errors import BatchOrigin, DataflowError, add_context
from unified_trainer.utils.numbers import is_integer
from unified_trainer.utils.prefetch import read_ahead
from unified_trainer.utils.trees import leading_size


class SplitOptions:
    """The steps from one split's batches to the loss. Registered names have been looked up already."""

    def __init__(
        self,
        kind: str,
        loss: Loss,
        trainer: Any = None,
        *,
        collate: Any = None,
        bind: Any = None,
        transform: Any = None,
        limit: Any = None,
        reduce: Any = None,
    ) -> None:
        self.kind, self.loss, self.trainer = kind, loss, trainer
        self.options = STAGE_OPTIONS[kind]
        self._collate: Collate | None = None
        if bind is True or (isinstance(bind, str) and bind == "auto"):
            self._collate = lambda context: loss.bind(context["batch"])
        elif bind is not None:
            self._collate = compile_spec(bind, self.options["bind"])
        if collate is not None:
            self._collate = compile_spec(collate, self.options["collate"])
        self._transform = None
        if transform is not None:
            self._transform = bind_context(transform, BATCH_KEYS, f"`{self.options['transform']}`")
        self.runs_code = any(map(_has_function, (collate, bind, transform)))
        self.fixed_limit = None if callable(limit) else self._check_limit(limit, "is")
        self.has_limit = limit is not None
        self._limit = None
        if callable(limit):
            role = f"`{self.options['limit']}`"
            self._limit = bind_context(limit, EPOCH_KEYS, role, subject_is_optional=True)
        self.reduce: Reduce = "mean" if reduce is None else reduce
        check_reduce(self.reduce, self.options["reduce"])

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
                f"`{self.options['limit']}` {verb} {limit!r}, but a limit is a number of batches: a whole "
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
                    raise DataflowError(f"`{self.options['transform']}` returned None. Return the batch.")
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
        self, batches: Iterable[tuple[Any, BatchOrigin]], convert: Callable[[Any], Any] | None, ahead: int
    ) -> Iterator[tuple[Call, BatchOrigin]]:
        """Apply `call` to each batch, `ahead` batches before it is needed."""
        calls = ((self.call(batch, origin, convert), origin) for batch, origin in batches)
        return read_ahead(calls, ahead) if ahead else calls


def _has_function(spec: Any) -> bool:
    return any(map(callable, spec.values())) if isinstance(spec, Mapping) else callable(spec)
