"""Matches the dotted names of layers and tensors."""

from collections.abc import Iterable


def has_dotted_suffix(name: str, ends: Iterable[str]) -> bool:
    """Return whether the last components of a dotted name are one of `ends`."""
    return any(f".{name}".endswith(f".{end}") for end in ends)
