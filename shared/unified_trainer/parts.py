"""Finds what packages offer whichever backend trains."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from unified_trainer.errors import InputError, install_command


@cache
def _parts() -> EntryPoints:
    """Finding them reads a file of every installed distribution."""
    return entry_points(group="unified_trainer.parts")


def load_part(name: str, extra: str, purpose: str) -> Any:
    """A module of a package. `purpose` starts the error."""
    try:
        return _parts()[name].load()
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {extra} extra ({error}). Run {install_command(extra)}."
        ) from error
