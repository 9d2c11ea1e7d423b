"""Picks a module's parameters by their dotted paths, to freeze, group or count them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_map_with_path

from unified_trainer.utils.errors import InputError, quoted
from unified_trainer_mlx.tensors import Module, flat

Pattern = str | re.Pattern[str] | Callable[[str], Any]
"""A glob for a parameter's path or for a layer above it, a compiled regex to search for, or a predicate."""


def _matcher(pattern: Pattern | Iterable[Pattern]) -> Callable[[str], Any]:
    if isinstance(pattern, str):
        return lambda path: any(fnmatch.fnmatchcase(path, pattern + end) for end in ("", ".*"))
    if isinstance(pattern, re.Pattern):
        return pattern.search
    if callable(pattern):
        return pattern
    if not isinstance(pattern, list | tuple | set):
        raise TypeError(f"{pattern!r} is no pattern. Give a glob, a compiled regex or a function of a path.")
    matchers = [_matcher(item) for item in pattern]
    return lambda path: any(matches(path) for matches in matchers)


def _owners(model: nn.Module, patterns: tuple[Any, ...]) -> list[tuple[nn.Module, str]]:
    """Return the layer and the key in it of each parameter that matches."""
    layers, paths = dict(model.named_modules()), flat(model.parameters())
    found = []
    for pattern in patterns:
        if not (matching := list(filter(_matcher(pattern), paths))):
            raise InputError(f"{pattern!r} matches no parameter. The model has: {quoted(paths)}.")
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
    """Let the parameters that match train again. A batch norm's statistics stay out of training."""
    for layer, key in _owners(model, (pattern, *more)):
        layer.unfreeze(recurse=False, keys=key)
    return model


def summary(model: nn.Module) -> dict[str, int]:
    """Return the numbers of `total`, `trainable` and `frozen` values. A tied array counts once."""
    total, trainable = (
        sum({id(array): array.size for array in flat(tree).values()}.values())
        for tree in (model.parameters(), model.trainable_parameters())
    )
    return {"total": total, "trainable": trainable, "frozen": total - trainable}


class _Groups(optim.MultiOptimizer):
    """A `MultiOptimizer` that gives each optimizer flat paths, so that a group may skip layers of a list."""

    def __init__(self, groups: list[tuple[Any, optim.Optimizer]]) -> None:
        self._patterns = [pattern for pattern, _ in groups]
        self._matchers = list(map(_matcher, self._patterns))
        super().__init__([optimizer for _, optimizer in groups], self._matchers[:-1])

    def _split_dictionary(self, gradients: dict[str, Any]) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = [{} for _ in self.optimizers]
        for path, value in flat(gradients).items():
            index = next((index for index, matches in enumerate(self._matchers) if matches(path)), None)
            if index is None:
                raise InputError(
                    f"No group of `optimizer_groups` matches `{path}`. Give a `default`, or freeze it."
                )
            groups[index][path] = value
        return groups

    def apply_gradients(self, gradients: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
        weights = flat(parameters)
        for pattern, matches in zip(self._patterns, self._matchers, strict=True):
            if not any(map(matches, weights)):
                raise InputError(
                    f"{pattern!r} in `optimizer_groups` matches no parameter. There are: {quoted(weights)}."
                )
        new: dict[str, Any] = {}
        for optimizer, group in zip(self.optimizers, self._split_dictionary(gradients), strict=True):
            new |= optimizer.apply_gradients(group, weights)
        return tree_map_with_path(lambda path, _: new[path], gradients)


def optimizer_groups(
    groups: Mapping[Any, optim.Optimizer] | Iterable[tuple[Any, optim.Optimizer]],
    default: optim.Optimizer | None = None,
) -> optim.Optimizer:
    """Combine pairs of a pattern and an optimizer. The first match wins, and `default` gets the rest."""
    pairs = list(groups.items() if isinstance(groups, Mapping) else groups)
    if default:
        pairs.append(("*", default))
    are_pairs = (isinstance(pair, tuple | list) and isinstance(pair[-1], optim.Optimizer) for pair in pairs)
    if not pairs or not all(are_pairs):
        raise TypeError(
            "`optimizer_groups` takes pairs of a pattern and an optimizer, as in {'head': SGD(0.1)}."
        )
    if len({id(optimizer) for _, optimizer in pairs}) < len(pairs):
        raise InputError(
            "Two groups share an optimizer, which would count each step twice. List both patterns in one."
        )
    return _Groups(pairs)
