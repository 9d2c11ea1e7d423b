"""Batches as nests of mappings, tuples, lists and dataclasses, with any framework's arrays as leaves."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unified_trainer.utils.errors import DataflowError, listed


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def is_numpy(value: Any) -> bool:
    """Whether a framework can take it as an array. Texts, dates and objects are left to the loss."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSUTMm"


def _fields(tree: Any) -> list[str]:
    is_instance = hasattr(type(tree), "__dataclass_fields__")
    return [field.name for field in dataclasses.fields(tree)] if is_instance else []


def _like(sequence: Sequence[Any], items: list[Any]) -> Any:
    kind: Any = type(sequence)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is np.ndarray:  # The usual cases, before the slower tests
        return function(tree)
    if type(tree) is tuple:
        return tuple([map_leaves(function, item) for item in tree])
    if isinstance(tree, tuple | list):
        return _like(tree, [map_leaves(function, item) for item in tree])
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if names := _fields(tree):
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
    elif not (children := [getattr(tree, name) for name in _fields(tree)]):
        yield tree
    for child in children:
        yield from leaves(child)


def leading_size(batch: Any) -> int:
    """The rows of the first array that has any axis, or else 1."""
    if type(batch) is tuple and batch and type(batch[0]) is np.ndarray and batch[0].ndim:
        return len(batch[0])
    for leaf in leaves(batch):
        if is_array(leaf) and len(leaf.shape):
            return int(leaf.shape[0])
    return 1


def describe(value: Any) -> str:
    """What a value offers, for a message."""
    if isinstance(value, Mapping):
        return f"a mapping with the keys {listed(value)}"
    if isinstance(value, tuple | list):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
    if is_array(value):
        return f"an array of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def stack(samples: Sequence[Any], path: str = "") -> Any:
    """One batch in the samples' own structure. A list of numbers is one leaf."""
    first = samples[0]
    if isinstance(first, Mapping):
        _check_alike(samples, path, lambda one: isinstance(one, Mapping) and one.keys() == first.keys())
        return {key: stack([one[key] for one in samples], f"{path}[{key!r}]") for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and not _only_numbers(first)):
        _check_alike(samples, path, lambda one: isinstance(one, tuple | list) and len(one) == len(first))
        parts = zip(*samples, strict=True)
        return _like(first, [stack(part, f"{path}[{index}]") for index, part in enumerate(parts)])
    arrays = [np.asarray(one) for one in samples]
    _check_alike(arrays, path, lambda one: one.shape == arrays[0].shape)
    return np.stack(arrays)


def _only_numbers(items: list[Any]) -> bool:
    return all(_only_numbers(item) if isinstance(item, list) else np.isscalar(item) for item in items)


def _check_alike(samples: Sequence[Any], path: str, is_like_first: Callable[[Any], bool]) -> None:
    for index, sample in enumerate(samples):
        if not is_like_first(sample):
            raise DataflowError(
                f"The samples of a batch cannot be stacked: sample[0]{path} is {describe(samples[0])}, but "
                f"sample[{index}]{path} is {describe(sample)}. Pad them to one form first."
            )
