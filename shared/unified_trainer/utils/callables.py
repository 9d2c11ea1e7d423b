"""Calls a user's function with the arguments that its signature names. The signature is read once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from unified_trainer.utils.errors import DataflowError, quoted

Context = Mapping[str, Any]

BATCH_KEYS = ("batch", "epoch", "batch_index", "kind", "trainer")
EPOCH_KEYS = ("epoch", "kind", "trainer")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """Return the parameters of a function or of a module's `forward`, or None if they cannot be read."""
    target = function if inspect.isclass(function) else getattr(function, "forward", function)
    try:
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return None


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def bind_context(
    function: Callable[..., Any], keys: Sequence[str], role: str, *, subject_is_optional: bool = False
) -> Callable[[Context], Any]:
    """Return a function that takes a context with these keys, and calls `function` with those that it names.

    The first key is the subject. A parameter that is named after a key gets it, and `**kwargs` gets the rest.
    If no parameter has the subject's name, the first other positional one gets the subject; an optional
    subject only if that parameter has no default. `role` names the function in errors.
    """
    if not callable(function):
        raise DataflowError(f"{role} is {function!r}, but it must be a function.")
    subject, parameters = keys[0], parameters_of(function)
    if parameters is None:
        return lambda context: function(context[subject])
    named = [parameter for parameter in parameters if parameter.kind not in VARIADIC]
    kinds = {parameter.kind for parameter in parameters}
    given = {parameter.name: parameter.name for parameter in named if parameter.name in keys}
    positional = [parameter for parameter in named if parameter.kind in POSITIONAL]
    unmatched = next((parameter for parameter in positional if parameter.name not in given), None)
    needs_value = unmatched is not None and unmatched.default is Parameter.empty
    if subject not in given and unmatched and (needs_value or not subject_is_optional):
        given[unmatched.name] = subject
    for parameter in named:
        if parameter.name not in given and parameter.default is parameter.empty:
            raise DataflowError(
                f"{role}, `{name_of(function)}`, needs an argument `{parameter.name}`, which nothing "
                f"provides. Give it a default, or name it after one of: {quoted(keys)}."
            )
    slots = [(given.get(parameter.name), parameter.default) for parameter in positional]
    if subject not in given.values() and Parameter.VAR_POSITIONAL in kinds:
        slots.append((subject, None))
    while slots and slots[-1][0] is None:
        slots.pop()
    by_name = [parameter.name for parameter in named if parameter.kind not in POSITIONAL]
    keywords = [name for name in by_name if name in given]
    if Parameter.VAR_KEYWORD in kinds:
        keywords += [key for key in keys if key not in given and key not in dict(slots)]

    def call(context: Context) -> Any:
        values = [default if key is None else context[key] for key, default in slots]
        return function(*values, **{key: context[key] for key in keywords})

    return call


def bind_dict(function: Callable[..., Any], keys: Sequence[str], role: str) -> Callable[[Context], Any]:
    """Adapt a function that takes either one dict with these keys, or some of the keys by name."""
    call = bind_context(function, ("context", *keys), role, subject_is_optional=True)
    absent = dict.fromkeys(keys)
    return lambda context: call({**absent, **context, "context": context})
