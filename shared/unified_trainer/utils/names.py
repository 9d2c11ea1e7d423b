"""Matches the dotted names of layers and tensors."""

from collections.abc import Iterable


def is_named(name: str, ends: Iterable[str]) -> bool:
    """Whether a dotted name ends in one of these."""
    return any(f".{name}".endswith(f".{end}") for end in ends)
