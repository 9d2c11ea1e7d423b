"""Imports and calls the functions that a config names. No other module does."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from unified_trainer.utils.callables import parameters_of
from unified_trainer.utils.errors import InputError, quoted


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
