"""Picks a module's parameters by their dotted paths, to freeze, group or count them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_map_with_path

from unified_trainer.utils.errors import InputError, listed
from unified_trainer_mlx.tensors import Module, flat

Pattern = str | re.Pattern[str] | Callable[[str], Any]
"""A glob for a whole path or for a layer above it, a compiled regex to search for, or a predicate."""


def _matcher(pattern: Pattern | Iterable[Pattern]) -> Callable[[str], Any]:
    if isinstance(pattern, str):
        return lambda path: any(fnmatch.fnmatchcase(path, pattern + end) for end in ("", ".*"))
    if isinstance(pattern, re.Pattern):
        return pattern.search
    if callable(pattern):
        return pattern
    if not isinstance(pattern, list | tuple | set):
        raise TypeError(f"{pattern!r} is no pattern. Give a glob, a compiled regex or a function of a path.")
    matchers = [_matcher(one) for one in pattern]
    return lambda path: any(matches(path) for matches in matchers)


def _owners(model: nn.Module, patterns: tuple[Any, ...]) -> list[tuple[nn.Module, str]]:
    """For each parameter that matches, its layer and its key there."""
    layers, paths, found = dict(model.named_modules()), flat(model.parameters()), []
    for pattern in patterns:
        if not (matching := list(filter(_matcher(pattern), paths))):
            raise InputError(f"{pattern!r} matches no parameter. The model has: {listed(paths)}.")
        for path in matching:
            owner = max((name for name in layers if not name or path.startswith(f"{name}.")), key=len)
            found.append((layers[owner], path.removeprefix(f"{owner}." if owner else "")))
    return found


def freeze_paths(model: Module, pattern: Pattern | Iterable[Pattern], *more: Pattern) -> Module:
    """Keep the parameters that match from training. A pattern that matches none is an error."""
    for layer, key in _owners(model, (pattern, *more)):
        layer.freeze(recurse=False, keys=key)
    return model


def unfreeze_paths(model: Module, pattern: Pattern | Iterable[Pattern], *more: Pattern) -> Module:
    """A batch norm's statistics stay out of training."""
    for layer, key in _owners(model, (pattern, *more)):
        layer.unfreeze(recurse=False, keys=key)
    return model


def summary(model: nn.Module) -> dict[str, int]:
    """The numbers of `total`, `trainable` and `frozen` values. A tied array counts once."""
    total, trainable = (
        sum({id(array): array.size for array in flat(tree).values()}.values())
        for tree in (model.parameters(), model.trainable_parameters())
    )
    return {"total": total, "trainable": trainable, "frozen": total - trainable}


class _Groups(optim.MultiOptimizer):
    """Unlike its base, it gives each optimizer flat paths, so that a group may skip layers of a list."""

    def __init__(self, groups: list[tuple[Any, optim.Optimizer]]) -> None:
        self._patterns = [pattern for pattern, _ in groups]
        self._matchers = list(map(_matcher, self._patterns))
        super().__init__([optimizer for _, optimizer in groups], self._matchers[:-1])

    def _split_dictionary(self, gradients: dict[str, Any]) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = [{} for _ in self.optimizers]
        for path, value in flat(gradients).items():
            part = next(
                (part for part, matches in zip(parts, self._matchers, strict=True) if matches(path)), None
            )
            if part is None:
                raise InputError(
                    f"No group of `optimizer_groups` matches `{path}`. Give a `default`, or freeze it."
                )
            part[path] = value
        return parts

    def apply_gradients(self, gradients: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
        weights = flat(parameters)
        for pattern, matches in zip(self._patterns, self._matchers, strict=True):
            if not any(map(matches, weights)):
                raise InputError(
                    f"{pattern!r} in `optimizer_groups` matches no parameter. There are: {listed(weights)}."
                )
        new: dict[str, Any] = {}
        for optimizer, part in zip(self.optimizers, self._split_dictionary(gradients), strict=True):
            new |= optimizer.apply_gradients(part, weights)
        return tree_map_with_path(lambda path, _: new[path], gradients)


def optimizer_groups(
    groups: Mapping[Any, optim.Optimizer] | Iterable[tuple[Any, optim.Optimizer]],
    default: optim.Optimizer | None = None,
) -> optim.Optimizer:
    """One optimizer from pairs of a pattern and an optimizer.

    The first match wins, and `default` gets the rest.
    """
    pairs = [
        *(groups.items() if isinstance(groups, Mapping) else groups),
        *([("*", default)] if default else ()),
    ]
    if not pairs or not all(
        isinstance(pair, tuple | list) and isinstance(pair[-1], optim.Optimizer) for pair in pairs
    ):
        raise TypeError(
            "`optimizer_groups` takes pairs of a pattern and an optimizer, as in {'head': SGD(0.1)}."
        )
    if len({id(optimizer) for _, optimizer in pairs}) < len(pairs):
        raise InputError(
            "Two groups share an optimizer, which would count each step twice. List both patterns in one."
        )
    return _Groups(pairs)
