"""The checked dataflow options of the training or the validation data."""

from collections.abc import Callable, Mapping
from typing import Any

from unified_trainer.config.data import STAGE_OPTIONS
from unified_trainer.dataflow.reduce import Reduce, check_reduce
from unified_trainer.dataflow.specs import Namer, compile_spec, is_whole_number
from unified_trainer.engine.user_loss import Call, Loss
from unified_trainer.utils.callables import BATCH_KEYS, EPOCH_KEYS, with_context
from unified_trainer.utils.errors import DataflowError, Origin, locate
from unified_trainer.utils.trees import leading_size


class SplitOptions:
    """`collate` and `bind` hold no registered name."""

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
        self.kind, self.loss, self.trainer, self.options = kind, loss, trainer, STAGE_OPTIONS[kind]
        self._name: Namer | None = None
        if bind is True or (isinstance(bind, str) and bind == "auto"):
            self._name = lambda context: loss.bind(context["batch"])
        elif bind is not None:
            self._name = compile_spec(bind, self.options["bind"])
        if collate is not None:
            self._name = compile_spec(collate, self.options["collate"])
        self._transform = None
        if transform is not None:
            self._transform = with_context(transform, BATCH_KEYS, f"`{self.options['transform']}`")
        self.runs_code = any(
            callable(part)
            for spec in (collate, bind, transform)
            for part in (spec.values() if isinstance(spec, Mapping) else [spec])
        )
        self.fixed_limit = None if callable(limit) else self._checked(limit, "is")
        self.has_limit, self._limit = limit is not None, None
        if callable(limit):
            role = f"`{self.options['limit']}`"
            self._limit = with_context(limit, EPOCH_KEYS, role, subject_is_optional=True)
        self.reduce: Reduce = "mean" if reduce is None else reduce
        check_reduce(self.reduce, self.options["reduce"])

    def epoch_context(self, epoch: int) -> dict[str, Any]:
        return {"epoch": epoch, "kind": self.kind, "trainer": self.trainer}

    def limit(self, epoch: int) -> int | None:
        """The batches of an epoch, at most."""
        if self._limit is None:
            return self.fixed_limit
        return self._checked(self._limit(self.epoch_context(epoch)), "gave")

    def _checked(self, limit: Any, verb: str) -> int | None:
        if limit is not None and not (is_whole_number(limit) and limit >= 0):
            raise DataflowError(
                f"`{self.options['limit']}` {verb} {limit!r}, but a limit is a number of batches: a whole "
                "number from 0 on, or None."
            )
        return None if limit is None else int(limit)

    def prepare(self, batch: Any, origin: Origin) -> Any:
        """Collate or bind, then transform."""
        if self._name is None and self._transform is None:
            return batch
        context = {"batch": batch, "batch_index": origin.batch_index, **self.epoch_context(origin.epoch)}
        try:
            if self._name:
                context["batch"] = self._name(context)
            if self._transform:
                context["batch"] = self._transform(context)
                if context["batch"] is None:
                    raise DataflowError(f"`{self.options['transform']}` returned None. Return the batch.")
        except Exception as error:
            locate(error, origin)
            raise
        return context["batch"]

    def call(self, batch: Any, origin: Origin, convert: Callable[[Any], Any] | None = None) -> Call:
        """A batch from the source as the loss's arguments. `convert` moves it to a framework."""
        batch = self.prepare(batch, origin)
        try:
            size = leading_size(batch)
            return self.loss.arguments(convert(batch) if convert else batch, size, named=bool(self._name))
        except Exception as error:
            locate(error, origin)
            raise
