"""Batches as nests of mappings, tuples, lists and dataclasses, with any framework's arrays as leaves."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unified_trainer.utils.errors import DataflowError, quoted


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def is_numpy(value: Any) -> bool:
    """Return whether a value is a NumPy array that a framework can take: no text, dates or objects."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSUTMm"


def is_instance_of(value: Any, module: str, kind: str) -> bool:
    """Return whether a value is of a library's class. This does not import the library."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _field_names(tree: Any) -> list[str]:
    is_instance = hasattr(type(tree), "__dataclass_fields__")
    return [field.name for field in dataclasses.fields(tree)] if is_instance else []


def _rebuild(sequence: Sequence[Any], items: list[Any]) -> Any:
    kind: Any = type(sequence)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a tree of the same structure, with the function applied to each leaf."""
    if type(tree) is np.ndarray:  # The usual cases, before the slower tests
        return function(tree)
    if type(tree) is tuple:
        return tuple([map_leaves(function, item) for item in tree])
    if isinstance(tree, tuple | list):
        return _rebuild(tree, [map_leaves(function, item) for item in tree])
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if names := _field_names(tree):
        tree = copy.copy(tree)
        for name in names:
            object.__setattr__(tree, name, map_leaves(function, getattr(tree, name)))
        return tree
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list):
        children: Any = tree
    elif isinstance(tree, Mapping):
        children = tree.values()
    else:
        children = [getattr(tree, name) for name in _field_names(tree)]
        if not children:
            yield tree
    for child in children:
        yield from leaves(child)


def leading_size(batch: Any) -> int:
    """Return a batch's size: the rows of its first array that has any axis, or else 1."""
    if type(batch) is tuple and batch and type(batch[0]) is np.ndarray and batch[0].ndim:
        return len(batch[0])
    for leaf in leaves(batch):
        if is_array(leaf) and len(leaf.shape):
            return int(leaf.shape[0])
    return 1


def describe(value: Any) -> str:
    """Describe a value's keys, length or shape, for a message."""
    if isinstance(value, Mapping):
        return f"a mapping with the keys {quoted(value)}"
    if isinstance(value, tuple | list):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
    if is_array(value):
        return f"an array of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def stack(samples: Sequence[Any], path: str = "") -> Any:
    """Stack samples into one batch of the same structure. A list of numbers is one leaf."""
    first = samples[0]
    if isinstance(first, Mapping):
        alike = [isinstance(item, Mapping) and item.keys() == first.keys() for item in samples]
        _check_alike(samples, path, alike)
        return {key: stack([item[key] for item in samples], f"{path}[{key!r}]") for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and not _only_numbers(first)):
        alike = [isinstance(item, tuple | list) and len(item) == len(first) for item in samples]
        _check_alike(samples, path, alike)
        columns = zip(*samples, strict=True)
        return _rebuild(first, [stack(column, f"{path}[{index}]") for index, column in enumerate(columns)])
    arrays = [np.asarray(item) for item in samples]
    _check_alike(arrays, path, [array.shape == arrays[0].shape for array in arrays])
    return np.stack(arrays)


def _only_numbers(items: list[Any]) -> bool:
    return all(_only_numbers(item) if isinstance(item, list) else np.isscalar(item) for item in items)


def _check_alike(samples: Sequence[Any], path: str, alike: list[bool]) -> None:
    if not all(alike):
        index = alike.index(False)
        raise DataflowError(
            f"The samples of a batch cannot be stacked: sample[0]{path} is {describe(samples[0])}, but "
            f"sample[{index}]{path} is {describe(samples[index])}. Pad them to one form first."
        )
