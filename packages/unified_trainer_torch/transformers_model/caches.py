"""Joins the library's caches of several rows into one that is padded on the left, and splits that again."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

Past = Mapping[str, Any]
"""A cache under the name by which its model takes it. It is empty if there is none."""

_NAMES = ("cache", "past_key_values", "cache_params")
"""The names under which a model may give and take its cache, which differ by version and kind."""


def past_of(output: Mapping[str, Any]) -> Past:
    return next(({name: output[name]} for name in _NAMES if output.get(name) is not None), {})


def is_plain(past: Past) -> bool:
    """Return whether a cache holds the keys and values of attention, and nothing else."""
    if type(next(iter(past.values()), None)) is not DynamicCache:
        return False
    kinds = DynamicLayer, DynamicSlidingWindowLayer
    return all(type(layer) in kinds and layer.keys is not None for layer in _layers(past))


def joined(pasts: Sequence[Past], longest: int) -> Past:
    """Return one cache for plain ones, of which the longest has seen so many tokens."""
    past = _copied(pasts[0], longest)
    for layer, *own in zip(*map(_layers, (past, *pasts)), strict=True):
        size = max(one.keys.shape[2] for one in own)
        for name in ("keys", "values"):
            tensors = (getattr(one, name) for one in own)
            setattr(layer, name, torch.cat([F.pad(x, (0, 0, size - x.shape[2], 0)) for x in tensors]))
    return past


def row_of(past: Past, row: int, length: int) -> Past:
    """Return the cache of one row of a joined one, without its padding."""
    own = _copied(past, length)
    for layer in _layers(own):
        layer.keys, layer.values = (x[row, None, :, -length:].clone() for x in (layer.keys, layer.values))
    return own


def _layers(past: Past) -> list[Any]:
    [cache] = past.values()
    return cache.layers


def _copied(past: Past, length: int) -> Past:
    """Return a cache with the same tensors, whose sliding windows have seen so many tokens."""
    [(name, cache)] = past.items()
    cache = copy.copy(cache)
    cache.layers = list(map(copy.copy, cache.layers))
    for layer in cache.layers:
        if layer.is_sliding:
            layer.cumulative_length = length
    return {name: cache}
