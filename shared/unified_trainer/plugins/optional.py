"""Reaches the modules of optional packages through entry points.

A module that needs one declares a `Protocol` and a `Plugin` of it. The package's `_plugin.py` shows mypy that
its module follows that protocol.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from unified_trainer.utils.errors import InputError, install_command
from unified_trainer.utils.installation import entry_points

Interface = TypeVar("Interface")


@dataclass(frozen=True)
class Plugin(Generic[Interface]):
    """A module of an optional package, which follows the protocol `Interface`."""

    name: str
    """The name of its entry point in `pyproject.toml`."""
    extra: str
    """The extra that installs what it imports."""

    def load(self, purpose: str) -> Interface:
        """Import the module. If the extra is missing, the error starts with `purpose`."""
        try:
            return entry_points("unified_trainer.plugins")[self.name].load()
        except ImportError as error:
            raise InputError(
                f"{purpose} needs the {self.extra} extra ({error}). Run {install_command(self.extra)}."
            ) from error


def lazy_names(
    package: str, extra: str, names: Sequence[str], modules: Sequence[str], first: str = "backend"
) -> Callable[[str], Any]:
    """Return a `__getattr__` for the package, which finds each of `names` in one of its `modules`.

    The module `first` is imported before them, and fails if the extra is missing. Module names are relative.
    Names are lazy since finding a backend imports its package, which must not import the framework.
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
