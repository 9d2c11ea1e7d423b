"""Calls a user's functions with the arguments that their signatures name.

This is also the only module that imports the functions that a config names.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

from unified_trainer.utils.errors import DataflowError, InputError, quoted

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


def import_module(reference: str, field: str) -> ModuleType:
    """Import `module` or the module of `module:function`. The working folder comes first on the path."""
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(reference.partition(":")[0])
    except ModuleNotFoundError as error:
        raise InputError(
            f"`{field}` is {reference}, which cannot be imported: {error}. Install it, or run from the "
            f"folder that holds it; this is {folder}."
        ) from None


def import_function(reference: str, field: str) -> Callable[..., Any]:
    """Import `module:function`. Errors name `field`, the config field that holds the reference."""
    module_name, _, name = reference.partition(":")
    module = import_module(reference, field)
    function: Any = module
    for attribute in name.split("."):
        function = getattr(function, attribute, None)
    if not callable(function):
        has = quoted(key for key, x in vars(module).items() if getattr(x, "__module__", "") == module_name)
        raise InputError(f"`{field}` is {reference}, but the module has no such function. It has: {has}.")
    return function


def call_with_args(
    reference: str, field: str, args: Mapping[str, Any], args_field: str, offered: Mapping[str, Any]
) -> Any:
    """Import a function and call it with all of `args`, and with those of `offered` that it names."""
    function = import_function(reference, field)
    parameters = parameters_of(function.__init__ if inspect.isclass(function) else function)
    if parameters is None:
        return function(**args)
    if inspect.isclass(function):
        parameters = parameters[1:]  # Without `self`
    names = [parameter.name for parameter in parameters]
    given = {name: offered[name] for name in names if name in offered} | dict(args)
    try:
        inspect.Signature(parameters).bind(**given)
    except TypeError as error:
        message = f"`{args_field}` does not fit {reference}: {error}. It takes {quoted(names)}."
        raise InputError(message) from None
    return function(**given)
