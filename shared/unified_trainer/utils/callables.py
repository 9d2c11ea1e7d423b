"""Gives a user's function the parts of a context that it names. Its signature is read once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from unified_trainer.utils.errors import DataflowError, listed

Context = Mapping[str, Any]

BATCH_KEYS = ("batch", "epoch", "batch_index", "kind", "trainer")
EPOCH_KEYS = ("epoch", "kind", "trainer")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """None if they cannot be read. A torch module takes anything, and passes it to its `forward`."""
    target = function if inspect.isclass(function) else getattr(function, "forward", function)
    try:
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return None


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def with_context(
    function: Callable[..., Any], keys: Sequence[str], role: str, *, subject_is_optional: bool = False
) -> Callable[[Context], Any]:
    """A function of a context with these keys, the first of which is its subject.

    A parameter that is named after a key gets it, and `**kwargs` gets the rest. The subject, if no parameter
    has its name, goes to the first other positional one; an optional subject, only if that has no default.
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
    other = next((parameter for parameter in positional if parameter.name not in given), None)
    if subject not in given and other and not (subject_is_optional and other.default is not other.empty):
        given[other.name] = subject
    for parameter in named:
        if parameter.name not in given and parameter.default is parameter.empty:
            raise DataflowError(
                f"{role}, `{name_of(function)}`, needs an argument `{parameter.name}`, which nothing "
                f"provides. Give it a default, or name it after one of: {listed(keys)}."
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


def with_dict(function: Callable[..., Any], keys: Sequence[str], role: str) -> Callable[[Context], Any]:
    """For a function that takes one dict with these keys, or those of them that it names."""
    call = with_context(function, ("context", *keys), role, subject_is_optional=True)
    absent = dict.fromkeys(keys)
    return lambda context: call({**absent, **context, "context": context})
