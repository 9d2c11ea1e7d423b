"""A user's loss function: what it is given, and what it may return."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from numbers import Real
from typing import Any, NamedTuple

from unified_trainer.engine.protocol import LossOutput
from unified_trainer.utils.errors import DataflowError, quoted
from unified_trainer.utils.trees import describe, is_array
from unified_trainer.utils.user_code import POSITIONAL, VARIADIC, name_of, parameters_of

_ALIASES = {
    "x": ("input", "inputs", "feature", "features", "token", "tokens", "input_ids"),
    "y": ("target", "targets", "label", "labels", "output", "outputs"),
}
_ANYTHING = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


class Call(NamedTuple):
    """A batch as the arguments of a loss."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size: int
    """The batch's rows, which are its weight unless the loss reports one."""


class Loss:
    """A user's loss function, with what its signature says about how to call it.

    With `takes_model`, the first parameter gets the model whatever its name; otherwise only one named `model`
    does. `extras` are given to a function that names them, and the first of them also to `**kwargs`. With
    `any_name`, a lone parameter gets the entire batch; otherwise only one named `batch` does.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        takes_model: bool = False,
        extras: Sequence[str] = (),
        any_name: bool = False,
        role: str = "The loss",
    ) -> None:
        if not callable(function):
            raise TypeError(f"`loss_fn` is {function!r}, but it must be a function.")
        self.function = function
        parameters = parameters_of(function)
        parameters = _ANYTHING if parameters is None else parameters
        named = [parameter for parameter in parameters if parameter.kind not in VARIADIC]
        kinds = {parameter.kind for parameter in parameters}
        names = [parameter.name for parameter in named]
        starts_positional = bool(named) and named[0].kind in POSITIONAL
        self._model_first = takes_model or (starts_positional and names[0] == "model")
        after_model = 1 if self._model_first and starts_positional else 0
        self._title = f"{role}, `{name_of(function)}({', '.join(names)})`,"
        self._any_args, self._any_kwargs = (kind in kinds for kind in VARIADIC)
        self.extras = [name for name in extras if name in names or (self._any_kwargs and name == extras[0])]
        if "model" in names and not self._model_first:
            self.extras.append("model")
        inputs = [parameter for parameter in named[after_model:] if parameter.name not in self.extras]
        self._names = [parameter.name for parameter in inputs]
        self._required = [parameter.name for parameter in inputs if parameter.default is parameter.empty]
        self._positional = [parameter.name for parameter in inputs if parameter.kind in POSITIONAL]
        self._positional_only = [
            parameter.name for parameter in inputs if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        # After a parameter that we fill by name, the batch's items can only be passed by name too.
        self._in_order = names[after_model:][: len(self._positional)] == self._positional
        first = self._positional[:1]
        is_lone = self._required in ([], first) and (first == ["batch"] or (any_name and self._required))
        self._batch_parameter = first[0] if is_lone else None
        self._accepted: set[tuple[int, tuple[str, ...]]] = set()

    def bind(self, batch: Any) -> Any:
        """Return the batch by the names of the loss's parameters, for `bind="auto"`."""
        if not self._names or (self._batch_parameter == "batch" and not _has_key(batch, "batch")):
            return batch
        if isinstance(batch, Mapping):
            keys = {name: (name, *_ALIASES.get(name, ())) for name in self._names}
            found = {name: [key for key in keys[name] if key in batch] for name in keys}
            bound = {name: batch[found[name][0]] for name in keys if found[name]}
        else:
            values = batch if isinstance(batch, tuple | list) else [batch]
            bound = dict(zip(self._names, values, strict=False))
        for name in self._required:
            if name not in bound:
                aliases = f" (or {quoted(_ALIASES[name])})" if name in _ALIASES else ""
                raise DataflowError(
                    f"{self._title} needs `{name}`{aliases}, but the batch is {describe(batch)}. "
                    f"Say where it is, as in bind={{'{name}': KEY, ...}}."
                )
        return bound

    def arguments(self, batch: Any, size: int, *, named: bool) -> Call:
        """Return a batch as checked arguments. `named` says that a collate or a bind chose its keys."""
        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        lone = self._batch_parameter
        if lone and not ((named or lone == "batch") and _has_key(batch, lone)):
            args = (batch,)
        elif isinstance(batch, tuple | list):
            args = tuple(batch)
        elif isinstance(batch, Mapping):
            kwargs = dict(batch)
            if self._positional_only:
                args = tuple(kwargs.pop(name) for name in self._positional_only if name in kwargs)
        else:
            args = (batch,)
        form = (len(args), tuple(kwargs))
        if form not in self._accepted:
            self._check(*form, batch)
            self._accepted.add(form)
        return Call(args, kwargs, size)

    def _check(self, count: int, keys: Sequence[str], batch: Any) -> None:
        given = {*self._positional[:count], *keys}
        unknown = [key for key in keys if key not in self._names]
        if self._any_kwargs:
            unknown = [key for key in unknown if not isinstance(key, str)]
        if missing := [name for name in self._required if name not in given]:
            problem = f"needs {quoted(missing)}"
            is_one_short = missing[-1:] == self._positional[-1:] and count + 1 == len(self._required) > 1
            if is_one_short and not self._model_first:
                problem += " (it gets the model only by the name `model`)"
        elif unknown:
            problem = f"does not take {quoted(unknown)}"
        elif count > len(self._positional) and not self._any_args:
            problem = f"takes {len(self._positional)} parts of a batch"
        else:
            return
        raise DataflowError(
            f"{self._title} {problem}, but the batch is {describe(batch)}. Pick and name its parts with "
            "`collate` or `bind`."
        )

    def invoke(self, model: Any, call: Call, **extras: Any) -> Any:
        args, kwargs, _ = call
        if not self._in_order:
            args, kwargs = (), {**dict(zip(self._positional, args, strict=False)), **kwargs}
        if self.extras:
            extras["model"] = model
            kwargs = {name: extras[name] for name in self.extras} | kwargs
        return self.function(model, *args, **kwargs) if self._model_first else self.function(*args, **kwargs)

    def mean_and_metrics(
        self, model: Any, call: Call, *, needs_metrics: bool = False, **extras: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Return the mean and the metrics, not yet checked. The logits of `(mean, logits)` are dropped."""
        result = self.invoke(model, call, **extras)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if is_pair and isinstance(result[1], Mapping):
            return result[0], dict(result[1])
        if is_pair and is_array(result[1]) and len(result[1].shape):
            return result[0], {}
        if needs_metrics:
            raise DataflowError(
                f"{self._title} gave {describe(result)}, but with `loss_has_aux` it must return "
                "(scalar, {name: scalar})."
            )
        return result, {}

    def to_output(self, mean: Any, metrics: dict[str, Any], size: Any) -> LossOutput:
        """Check what the loss returned. Its metric `weight`, if it has one, replaces the batch's `size`."""
        if not is_array(mean) or len(mean.shape):
            fix = "Take its mean" if is_array(mean) else "Return a scalar array, or (scalar, {name: scalar})"
            raise DataflowError(f"{self._title} must return a scalar, but it gave {describe(mean)}. {fix}.")
        for name, value in metrics.items():
            if not isinstance(name, str) or not is_scalar(value):
                raise DataflowError(
                    f"{self._title} gave {describe(value)} as the metric {name!r}, among {quoted(metrics)}. "
                    "Metrics are scalars with names."
                )
        return LossOutput(mean, metrics.pop("weight", size), metrics)

    def __call__(self, model: Any, call: Call, **extras: Any) -> LossOutput:
        return self.to_output(*self.mean_and_metrics(model, call, **extras), call[2])


def is_scalar(value: Any) -> bool:
    return not len(value.shape) if is_array(value) else isinstance(value, Real)


def _has_key(batch: Any, key: str) -> bool:
    return isinstance(batch, Mapping) and key in batch
