"""Lets a package offer names without importing its framework, since finding a backend imports the package."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from unified_trainer.utils.errors import install_command


def lazy_names(
    package: str, extra: str, names: Sequence[str], modules: Sequence[str], first: str = "backend"
) -> Callable[[str], Any]:
    """Return a `__getattr__` for the package, which finds each of `names` in one of its `modules`.

    The module `first` is imported before them, and fails if the extra is missing. Names are relative.
    """

    def get(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            importlib.import_module(f".{first}", package)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{error}. Run {install_command(extra)}.", name=error.name) from error
        imported = (importlib.import_module(f".{module}", package) for module in modules)
        return next(getattr(module, name) for module in imported if hasattr(module, name))

    return get
